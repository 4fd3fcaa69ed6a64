"""Omni's operators, computed by hp-ops and torch. Importing one of these modules defines its operators."""
