"""Runs several of ms-swift's jobs in one process, since it is slow to start."""

import json
from pathlib import Path

from swift import RLHFArguments, SftArguments, rlhf_main, sft_main
from swift.rewards import ORM, orms


class Sevens(ORM):
    def __call__(self, completions, **unused):
        return [float(text.count("7")) for text in completions]


orms["sevens"] = Sevens
for job in json.loads(Path("jobs.json").read_text()):
    if "rlhf_type" in job:
        rlhf_main(RLHFArguments(**job))
    else:
        sft_main(SftArguments(**job))
