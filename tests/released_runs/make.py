"""Store a tiny run as a released commit writes it. From a checkout of that commit:

    PYTHONPATH=.:tests python PATH/TO/make.py PATH/TO/format_N.tar.xz

The archive holds the starting model, the data, the run, and the run's answers to `asked.jsonl`.
"""

import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from conftest import call, make_data, make_model, make_records, write_records

import adapt
import run_moe

with TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "w:xz") as archive:
    folder = Path(scratch)
    start, data = make_model(folder / "start"), make_data(folder / "data", ["fruit", "ships"], train=40)
    (folder / "data/dev/ships.jsonl").unlink()  # so that one domain has its dev questions held out
    call(adapt, data_dir=data, run_dir=folder / "run", model_name_or_path=start, learning_rate=1e-2)
    asked = [record for domain in ("fruit", "ships", "tools") for record in make_records(domain, 10, "asked")]
    questions = write_records(folder / "asked.jsonl", asked)
    exact = {"exact": True} if hasattr(run_moe.AnswerOptions, "exact") else {}  # the first release has no shortcuts
    call(run_moe, run_dir=folder / "run", predict_file=questions, output_dir=folder / "answers", **exact)
    archive.add(folder, ".")
