"""What all operators share: back-end choice, the custom-op pattern, chips, tiling and launching."""
