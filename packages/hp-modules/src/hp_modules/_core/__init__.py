"""How a fused forward is installed in one module. docs/how-fusing-works.md gives the overview."""
