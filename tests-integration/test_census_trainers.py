"""The census of DPO, of LoRA on chosen modules and of images, against real runs on the CPU."""

import contextlib
import copy
import io
import json

import peft
import pytest
import torch
import transformers
from census_support import language_loss, real_model, real_peak_bytes, real_saved_bytes, small_census, storage_bytes

import hp_modules
import hp_ops
from hp_census import CensusError, census
from hp_census._cli import main

SEQ_LEN = 64
PLANS = pytest.mark.parametrize("plan", ["none", "fused"])


def planned(model, plan):
    if plan == "fused":
        assert hp_modules.fuse(model, quiet=True).replaced
    return model


def priced(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())["peak_bytes"]


def adapted(model, targets="all-linear", dropout=0.0):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, lora_dropout=dropout)).train()


@PLANS
@pytest.mark.parametrize(
    ("targets", "dropout", "precision"),
    [(["q_proj", "v_proj"], 0, "pure"), (["mlp.down_proj", "lm_head"], 0.05, "pure"), (["o_proj"], 0.05, "mixed")],
    ids=str,
)
def test_lora_on_chosen_modules(plan, targets, dropout, precision):
    options = {"lora": 4, "lora_targets": targets, "lora_dropout": dropout, "precision": precision}
    report = small_census("llama", seq_len=SEQ_LEN, dtype="bf16", plan=plan, fp32_frozen=False, **options)
    model = adapted(planned(real_model("llama", torch.bfloat16), plan), targets, dropout)
    loss, inputs = language_loss(model, SEQ_LEN)
    loss = torch.autocast("cpu", enabled=precision == "mixed")(loss)
    assert report.saved_bytes == real_saved_bytes(model, loss)
    assert report.parameter_bytes == storage_bytes(model.parameters())
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, inputs), rel=0.02)


@PLANS
@pytest.mark.parametrize("lora", [None, 4])
def test_dpo(plan, lora):
    report = small_census("llama", {"vocab_size": 2048}, seq_len=SEQ_LEN, dtype="bf16", plan=plan, dpo=True, lora=lora)
    policy = planned(real_model("llama", torch.bfloat16, vocab_size=2048), plan)
    policy, reference = (adapted(policy),) * 2 if lora else (policy, copy.deepcopy(policy).eval())
    tokens = torch.randint(5, 2048, (2, SEQ_LEN))

    def score(model):
        if plan == "fused":  # As under hp-fuse, whose lazy logits hold a copy of the hidden states.
            decoder = (model.get_base_model() if lora else model).model
            hidden = decoder(input_ids=tokens.clone(), use_cache=False).last_hidden_state
            labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
            return hp_ops.linear_log_probs(hidden, model.lm_head.weight, labels).sum(-1), hidden.detach().clone()
        logits = model(input_ids=tokens.clone(), use_cache=False).logits.float()
        labels = tokens[:, 1:].clone()
        per_token = logits[:, :-1].log_softmax(-1).gather(2, labels.unsqueeze(2)).squeeze(2)
        return (per_token * (labels != -100)).sum(-1), logits

    def loss():
        ours, _logits = score(policy)
        with torch.no_grad(), policy.disable_adapter() if lora else contextlib.nullcontext():
            theirs, _ = score(reference)
        return -torch.nn.functional.logsigmoid(0.1 * ((ours[:1] - ours[1:]) - (theirs[:1] - theirs[1:]))).mean()

    assert report.saved_bytes == real_saved_bytes(policy, loss)
    held = [tokens, *reference.parameters()]
    assert report.peak_bytes == pytest.approx(real_peak_bytes(policy, loss, held), rel=0.02)


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    text = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
    ids = {"image_token_id": 500, "video_token_id": 501, "vision_start_token_id": 502, "vision_end_token_id": 503}
    folder = tmp_path_factory.mktemp("qwen3_vl")
    transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids).save_pretrained(folder)
    return folder


@PLANS
@pytest.mark.parametrize("freeze", [(), ("tower",), ("tower", "projector")], ids=str)
def test_qwen3_vl_with_images(qwen3_vl, plan, freeze):
    options = {"seq_len": SEQ_LEN, "batch_size": 2, "images": 2, "image_pixels": 32 * 32, "freeze": freeze}
    report = census(qwen3_vl, device="cpu", dtype="fp32", plan=plan, **options)
    model = planned(
        transformers.Qwen3VLForConditionalGeneration(transformers.AutoConfig.from_pretrained(qwen3_vl)), plan
    )
    model.train().model.visual.requires_grad_("tower" not in freeze)
    model.model.visual.merger.requires_grad_("projector" not in freeze)
    image = [502, *[500] * 16, 503]
    tokens = torch.tensor([[7, 8, *image, 9, *image, *range(10, 35)]] * 2)
    batch = {"input_ids": tokens, "labels": tokens, "mm_token_type_ids": (tokens == 500).long()}
    batch |= {"pixel_values": torch.randn(4 * 64, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 8, 8]] * 4)}

    def loss():
        return model(**batch, use_cache=False).loss

    assert report.saved_bytes == real_saved_bytes(model, loss)
    assert report.gradient_bytes == storage_bytes(each for each in model.parameters() if each.requires_grad)
    assert report.peak_bytes == pytest.approx(real_peak_bytes(model, loss, list(batch.values())), rel=0.02)


def test_images_that_leave_no_text(qwen3_vl):
    with pytest.raises(CensusError, match="take 72 tokens, which leaves no text in --seq-len 64"):
        census(qwen3_vl, seq_len=SEQ_LEN, images=4, image_pixels=32 * 32)


@pytest.mark.parametrize("job", [{"images": 2, "image_pixels": 64 * 64}, {"dpo": True}], ids=str)
def test_a_search_names_the_peak_of_its_own_flags(qwen3_vl, job):
    job = job | {"seq_len": 256, "world_size": 2, "global_batch": 2, "plan": "none", "device": "cpu"}
    plain, recomputing = (census(qwen3_vl, fsdp=2, recompute=mode, **job).peak_bytes for mode in ("none", "full"))
    found = census(qwen3_vl, search=True, memory=(plain + recomputing) // 2, **job).search
    assert any("--recompute-layers" in entry["flags"] for entry in found)
    for entry in found:
        flags = [part for name, value in job.items() for part in (f"--{name.replace('_', '-')}", str(value))]
        assert priced(qwen3_vl, *(flag for flag in flags if flag != "True"), *entry["flags"]) == entry["peak_bytes"]


def test_tensor_parallelism_does_not_bring_back_the_logits():
    sizes = {"num_hidden_layers": 4, "vocab_size": 151936}
    split, whole = (
        census("qwen3", set=sizes, seq_len="32k", recompute="full", **layout)
        for layout in ({"fsdp": 4, "tp": 2}, {"fsdp": 8})
    )
    assert split.peak_bytes < 1.15 * whole.peak_bytes


@pytest.mark.exhaustive
def test_fusing_takes_llamafactorys_7b_lora_dpo_under_0_6_of_stock_on_a_910b3(tmp_path):
    qwen = {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    qwen |= {"vocab_size": 152064, "num_attention_heads": 28, "num_key_value_heads": 4, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(qwen))
    job = {"model_name_or_path": str(tmp_path), "stage": "dpo", "dataset": "pairs", "bf16": True, "cutoff_len": 8192}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"per_device_train_batch_size": 1}))
    stock, fused = (
        census(tmp_path / "job.yaml", plan=plan, device="910b3", remedy=False) for plan in ("none", "fused")
    )
    print(f"{fused.peak_bytes / 2**30:.1f} GiB against {stock.peak_bytes / 2**30:.1f}")
    assert "linear_log_probs" in fused.backends
    assert fused.peak_bytes < 0.6 * stock.peak_bytes
