"""Works out which commands a bash script would start, and starts none.

`syntax` parses, `expansion` turns words into arguments, `interpreter` follows the control flow, and
`commands` has the builtins. What only running could tell is carried along as a mark (`state`).
"""
