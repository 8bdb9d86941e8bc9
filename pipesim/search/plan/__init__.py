"""`plan`: best-first branch and bound over the keys that a scenario leaves open.

    config      degrees, micro-batch size, recompute, ZeRO     what a layer costs
    candidate   a config, a schedule and a placement           how passes wait for each other
    layout      a candidate and a split                        what the engine runs

    space/ -> tree -> planner -> split_search -> trials -> figures, gains
               |                     |
               +------ bounds/ ------+

`space` says which choices there are, `tree` settles them one level at a time, and `planner` decides
which branch is next. Every level has a lower bound, tighter and slower than the one above. Only a
layout whose bound beats the best step so far is simulated, and every time shown is the engine's.

Where the bounds cannot rule the rest out, the search keeps to a budget. The result then says
`optimal: false`, and gives the lowest bound of all that is left.
"""
