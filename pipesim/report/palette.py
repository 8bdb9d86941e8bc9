"""Colours, from Okabe and Ito's set for colour-blind readers, and what each stands for."""

from enum import IntEnum
from typing import NamedTuple

ORANGE, SKY, GREEN, YELLOW = "#E69F00", "#56B4E9", "#009E73", "#F0E442"
BLUE, VERMILION, PURPLE = "#0072B2", "#D55E00", "#CC79A7"
INK, SLATE, GREY, MIST = "#1F2328", "#59636E", "#A8B0B9", "#E6E9ED"

SERIES = (BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, SLATE, YELLOW, GREY)
ERRORS = ("#A6D6F2", "#F7EE8A", "#F3C14F", "#EB9433", "#E2662B")
"""For what rounding explains, and then for ever larger errors. Dark text is legible on each."""


class Activity(IntEnum):
    """What a device can be seen doing. The first four are the passes, in the order of `Kind`."""

    FORWARD = 0
    BACKWARD = 1
    INPUT_GRADIENT = 2
    WEIGHT_GRADIENT = 3
    OPTIMIZER = 4
    TIE_REDUCTION = 5
    GRADIENT_REDUCTION = 6
    WEIGHT_GATHERING = 7
    LOADING = 8

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Look(NamedTuple):
    letter: str
    colour: str
    terminal_colour: str


LOOKS = {
    Activity.FORWARD: Look("F", SKY, "cyan"),
    Activity.BACKWARD: Look("B", ORANGE, "yellow"),
    Activity.INPUT_GRADIENT: Look("I", YELLOW, "yellow"),
    Activity.WEIGHT_GRADIENT: Look("W", GREEN, "green"),
    Activity.OPTIMIZER: Look("O", SLATE, "default"),
    Activity.TIE_REDUCTION: Look("T", PURPLE, "magenta"),
    Activity.GRADIENT_REDUCTION: Look("R", BLUE, "blue"),
    Activity.WEIGHT_GATHERING: Look("G", VERMILION, "red"),
    Activity.LOADING: Look("L", GREY, "default"),
}

BATCH_COLOURS = {"prefill": ORANGE, "mixed": GREEN, "decode": SKY}

_MEMORY_COLOURS = {
    "weights": BLUE,
    "tied_copies": PURPLE,
    "gradients": ORANGE,
    "kv_cache": ORANGE,
    "optimizer_state": GREY,
    "activations": SKY,
    "temporaries": YELLOW,
    "transfer_buffers": GREEN,
}


def memory_colour(kind: str) -> str:
    return _MEMORY_COLOURS.get(kind, SLATE)


def series_colour(index: int) -> str:
    return SERIES[index % len(SERIES)]
