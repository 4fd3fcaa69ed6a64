"""Every trainer's function that has a switch."""

from hp_modules._trainers import llamafactory, swift, swift_sp, trl, verl

ENTRIES = (*trl.ENTRIES, *llamafactory.ENTRIES, *swift.ENTRIES, *swift_sp.ENTRIES, *verl.ENTRIES)
