"""The `pipesim` process."""

import atexit
import gc


def main() -> None:
    # Imports make many objects and no garbage. Searching them for cycles, on the way and again at
    # exit, would be a sixth of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

    from pipesim import cli

    cli.main(prog_name="pipesim")


if __name__ == "__main__":
    main()
