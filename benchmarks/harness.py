"""Running a study's parts, timing a function in a fresh process, and printing tables."""

import argparse
import json
import resource
import subprocess
import sys
import warnings

import pandas as pd


def show(rows):
    table = pd.DataFrame(rows)
    lines = [table.columns, ["---"] * table.shape[1], *table.astype(object).fillna("").to_numpy()]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def fresh(function, *args, limit=None):
    study, call = sys.modules["__main__"].__spec__.name, json.dumps([function.__name__, *args])
    command = [sys.executable, "-m", study, "--call", call]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=limit)
    return json.loads(done.stdout.splitlines()[-1])


def median_of_three(function, *args):
    return pd.DataFrame([fresh(function, *args) for _ in range(3)]).median()


def main(*functions):
    study, parts = sys.modules["__main__"], {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=study.__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.call:
        name, *arguments = json.loads(options.call)
        print("\n" + json.dumps(getattr(study, name)(*arguments)))  # after whatever a peer prints
    for part in () if options.call else options.parts:
        parts[part]()
