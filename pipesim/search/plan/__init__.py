"""`plan`: branch and bound over the keys that a scenario leaves open.

    config      degrees, micro-batch size, ZeRO stage, recompute     what a layer costs
    candidate   a config, a schedule and a placement                 how passes wait for each other
    layout      a candidate and a split                              what the engine runs

Each level has a lower bound on the step time and on peak memory, tighter and slower to work out
than the one above. Only a layout whose bound beats the best step so far is simulated.

A cost that the bounds leave out only makes them looser. Where they are too loose to rule out the
rest, the search keeps to a budget, and the result says `optimal: false`.
"""
