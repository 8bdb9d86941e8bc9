"""Everything that tries more than one layout: `auto` choices, remedies, `plan` and `sweep`."""
