"""Every trainer's function that has a switch."""

from hp_modules._trainers import llamafactory, swift, trl, verl

ENTRIES = (*trl.ENTRIES, *llamafactory.ENTRIES, *swift.ENTRIES, *verl.ENTRIES)
