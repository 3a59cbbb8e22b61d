"""The flags of the commands that compose a config. Imports no Hydra."""

import argparse


def build_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {module}", description=description, add_help=False)
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a job for each combination of a=1,2")
    parser.add_argument("-cd", "--config-dir", help="a directory with your own options")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print each job's config, and run nothing")
    parser.add_argument("--resume", metavar="ID", help="run the jobs that <out>/sweeps/ID.json records")
    return parser
