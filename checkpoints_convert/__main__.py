"""`python -m checkpoints_convert SRC DST` is `jaxllm convert SRC DST`."""

from jaxllm.cli import convert_main

if __name__ == "__main__":
    convert_main()
