"""Bounds on input, set well above real use, so that a typo or a hostile file fails at once."""

FILE_BYTES = 2**20
NESTING_DEPTH = 32
EXPANDED_NODES = 200_000
LAYERS = 20_000
PIPELINE_RANKS = 1024
STAGES = 4096
DEVICES = 2**20
ACTIONS = 10_000_000
DEVICE_ACTIONS = 1_000_000
AUTO_CHOICES = 2_000_000
"""For `schedule: auto`: actions, times the stages among which a device chooses each."""
SCHEDULE_FILE_BYTES = 32 * 2**20
DIMENSION = 2**31
TRAINING_STEPS = 10_000
REQUESTS = 1_000_000
PROMPT_BATCHES = 5_000_000
LOG_BYTES = 16 * 2**30
"""Unpacked. A log is read a line at a time."""
CONFIG_BYTES = 16 * 2**20
"""A Hugging Face config, or torchtitan's printed one."""
GZIP_EXPANSION = 500
TRACE_FILES = 16_384
TRACE_EVENTS = 20_000_000
"""In one file: operators, annotations, launches and kernels."""
TRACE_NAMES = 1_000_000
TRACE_EVENT_BYTES = 16 * 2**20
SCRIPT_STEPS = 100_000
"""In following a launch script: commands, and the text that they build."""
