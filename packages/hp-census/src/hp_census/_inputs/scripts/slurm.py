"""The variables that Slurm gives a batch script, as far as its `#SBATCH` lines settle them."""

import re

from hp_census._inputs.scripts.words import Variables, Word

_OPTION = re.compile(r"(?<=\s)(--[\w-]+[= ]|-[A-Za-z]) *[\"']?([^\s\"'-][^\s\"']*)")
_NODES = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
# By option, the variables that it gives, and the form of a value that holds their number.
_GIVEN = {
    "--nodes": (_NODES, r"(\d+)"),
    "-N": (_NODES, r"(\d+)"),
    "--ntasks": (("SLURM_NTASKS", "SLURM_NPROCS"), r"(\d+)"),
    "-n": (("SLURM_NTASKS", "SLURM_NPROCS"), r"(\d+)"),
    "--ntasks-per-node": (("SLURM_NTASKS_PER_NODE",), r"(\d+)"),
    "--gpus-per-node": (("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"), r"(\d+)"),
    "--gres": (("SLURM_GPUS_ON_NODE",), r"gpu:(?:[\w.-]+:)?(\d+)"),
}


def slurm_variables(text: str) -> Variables:
    """A count that the lines leave open is unknown, so that no `${SLURM_NNODES:-1}` is taken for its default."""
    lines = re.findall(r"(?m)^#SBATCH(\s[^#\n]*)", text)
    counts = (name for names, _ in _GIVEN.values() for name in names)
    variables: Variables = {name: (Word(f"${name}", f"Slurm's `${name}`"),) for name in counts if lines}
    for option, value in (found for line in lines for found in _OPTION.findall(line)):
        names, form = _GIVEN.get(option.rstrip("= "), ((), ""))
        if number := re.fullmatch(form, value):
            variables |= dict.fromkeys(names, (Word(number[1]),))
    return variables
