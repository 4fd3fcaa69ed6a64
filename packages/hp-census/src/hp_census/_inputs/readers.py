"""The table of trainers whose files are recognised."""

from hp_census._inputs.llamafactory import is_llamafactory, read_llamafactory
from hp_census._inputs.swift import is_swift, read_swift
from hp_census._inputs.train_yaml import read_train_yaml

# Each row has a test of the document, with its top-level keys in lower case, and the function that fills a `JobFile`
# from it. The first row that matches counts. A file that none matches is a model's config.
READERS = (
    (is_swift, read_swift),
    (is_llamafactory, read_llamafactory),
    (lambda keys: "model_type" not in keys and "auto_map" not in keys, read_train_yaml),
)
