"""What it costs a step to follow a script's variables, as a share of that step's time.

Two whole runs differ by far more than that, so the script clocks the code that does it.

    python benchmarks/rules.py
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import contestant

import rainband

SCRIPT = Path(__file__).with_name("rules_script.py")
STEPS = {"S": 400, "C": 60, "L": 40}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(STEPS), help="default: %(default)s")
    args = parser.parse_args()
    print("| model | workers | ms a step | ms for the variables | share | ms at the first batch |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, contestant.one_host() as cluster:
        data = contestant.prepare_data(Path(folder))
        with rainband.Client(cluster.address, token=cluster.token) as client:
            for model, workers in ((model, workers) for model in args.models for workers in (1, 2)):
                keys = {"workers": workers, "min_workers": workers, "max_steps": STEPS[model]}
                words = [json.dumps({"model": model, "data": data})]
                run = client.submit(SCRIPT, script=True, args=words, threads=1, **keys)
                if failure := run.wait().failure:
                    raise RuntimeError(failure.message)
                run.save_files(folder)
                steps = json.loads(Path(folder, "files/seconds.json").read_text())
                whole, own = (1000 * statistics.median(each) for each in zip(*steps, strict=True))
                cells = (
                    f"{whole:.1f}",
                    f"{own:.2f}",
                    f"{own / whole:.1%}",
                    f"{1000 * steps[0][1]:.0f}",
                )
                print("", model, workers, *cells, "", sep=" | ")


if __name__ == "__main__":
    main()
