"""The factories, and the fused forwards that they install."""
