"""The same as `alive convert`: python tools/convert_checkpoint.py to-megatron HF OUT"""

import sys

from megatron_alive.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
