"""Lower bounds on a step's time and on its peak memory, from loose and quick to tight and slow.

    bound          holds for                           takes its costs from
    any_schedule   all schedules and splits            floors
    all_splits     all splits of one schedule          floors, along the schedule's `paths`
    splits         given splits, along some paths      floors, or the exact `cost_table`
    longest_path   given splits, along every path      the exact `cost_table`

`floors` are what each kind of layer costs at least. Both they and the table ask the cost model,
and hold no formula for a kernel or a collective. A cost that they leave out only loosens a bound.
"""
