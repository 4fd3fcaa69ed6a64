"""What TRL's tests share."""

import json

import transformers
from trainer_support import CLASSES, WORDY_SUMS, save_tiny_model


def write_models_and_data(folder):
    for name in ("model", "reward"):
        save_tiny_model(folder / name, classes=CLASSES)
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    reward.save_pretrained(folder / "reward")
    save_tiny_model(folder / "teacher", classes=CLASSES, hidden_size=48)
    (folder / "sums.json").write_text(json.dumps(WORDY_SUMS))
    return folder
