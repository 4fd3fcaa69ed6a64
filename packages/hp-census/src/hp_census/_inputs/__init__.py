"""Stage 1: reads flags, configs and train.yaml files into one `Job` and the config of its model."""
