"""Models are edited in ordinary ways, before and after fusing. The fused model must equal stock whatever the edits."""

import copy
import functools
from types import MethodType

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from modules_support import assert_same_results, batch, kernel_calls, tiny_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

import hp_modules

# Each line may go into a forward, where `h` is the value on its way. Some are harmless until an edit below wakes them.
LINES = [
    "h = h * 1",
    "h = h * self.gain",
    "h = h * self.config.gain",
    "h = h * GAIN",
    "h = helper(h)",
    "h = self.method(h)",
    "if getattr(self, 'mask', None) is not None: h = h * self.mask",
    "if self.config.records: self.seen.append(h)",
    "self.seen.append(h)",
    "self.calls += 1",
    "h = h * (1 + self.calls)",
    "h = h if self.training else h.detach()",
    "h = h.to(self.dtype)",
    "h = h.clamp(-0.5, 0.5)",
    "h = checkpoint(torch.mul, h, 1, use_reentrant=False)",
    "with torch.no_grad(): self.seen.append(h.sum())",
    "if h.requires_grad: h.register_hook(lambda gradient: 2 * gradient)",
]
FORWARDS = {
    "norm": """
def forward(self, x):
    h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
    {}
    return self.weight * h
""",
    "mlp": """
def forward(self, x):
    h = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    {}
    return self.down_proj(h)
""",
    "attention": """
def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
    h = hidden_states
    {}
    q, k, v = (p(h).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj))
    q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
    attend = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
    out, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling)
    return self.o_proj(out.flatten(2)), None
""",
    "model": """
def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
    h = self.model(input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state
    {}
    logits = self.lm_head(h)
    loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size)
    return CausalLMOutputWithPast(loss=loss, logits=logits)
""",
}
PATHS = {"norm": "model.norm", "mlp": "model.layers.0.mlp", "attention": "model.layers.0.self_attn", "model": ""}
INPUTS = batch(length=6) | {"attention_mask": torch.arange(6) >= torch.tensor([[0], [2]])}


@functools.cache
def pristine():
    return tiny_model(num_hidden_layers=1)


class Subject:
    """A model whose edited parts have classes and globals of their own, so that no edit outlives it."""

    def __init__(self):
        self.model = copy.deepcopy(pristine())
        self.model.config.gain, self.model.config.records = 1.0, False
        self.scope = vars(llama) | {"__name__": "edited", "checkpoint": checkpoint, "GAIN": 1.0, "helper": lambda h: h}
        self.seen, self.parts = [], {name: self.model.get_submodule(path) for name, path in PATHS.items()}
        for part in self.parts.values():
            members = {"gain": 1.0, "dtype": torch.float32, "method": lambda self, h: h}
            part.__class__ = type(type(part).__name__, (type(part),), members)
            part.config, part.seen, part.calls = self.model.config, self.seen, 0

    def rewrite(self, name, line):
        exec(FORWARDS[name].format(line), self.scope)
        type(self.parts[name]).forward = self.scope.pop("forward")

    def step(self):
        """The loss, the gradients and the side effects. The loss has a term for each tensor that was recorded."""
        self.seen.clear()
        self.model.zero_grad()
        loss = self.model(**INPUTS).loss + sum(each.abs().mean() for each in self.seen)
        loss.backward()
        effects = torch.tensor([len(self.seen), *(part.calls for part in self.parts.values())])
        gradients = {name: weight.grad for name, weight in self.model.named_parameters() if weight.grad is not None}
        return {"loss": loss.detach(), "effects": effects, **gradients}


def _hook(subject, part):
    next(part.children(), part).register_forward_hook(lambda module, inputs, out: subject.seen.append(torch.ones(1)))


# Each takes a subject and one of its parts.
EDITS = {
    "attribute": lambda subject, part: setattr(part, "gain", 0.5),
    "attribute back": lambda subject, part: setattr(part, "gain", 1.0),
    "class attribute": lambda subject, part: setattr(type(part), "gain", 1.5),
    "config": lambda subject, part: setattr(part.config, "gain", 0.7),
    "flag": lambda subject, part: setattr(part.config, "records", not part.config.records),
    "global": lambda subject, part: subject.scope.update(GAIN=0.6),
    "helper": lambda subject, part: subject.scope.update(helper=torch.tanh),
    "recording helper": lambda subject, part: subject.scope.update(helper=lambda h: subject.seen.append(h) or h),
    "rope": lambda subject, part: subject.scope.update(apply_rotary_pos_emb=lambda q, k, cos, sin: (q, -k)),
    "method": lambda subject, part: setattr(type(part), "method", lambda self, h: functional.softsign(h)),
    "instance's method": lambda subject, part: setattr(part, "method", MethodType(lambda self, h: -h, part)),
    "buffer": lambda subject, part: part.register_buffer("mask", torch.tensor(0.4)),
    "counter": lambda subject, part: setattr(part, "calls", part.calls + 1),
    "epsilon": lambda subject, part: setattr(subject.parts["norm"], "variance_epsilon", 0.3),
    "activation": lambda subject, part: setattr(subject.parts["mlp"], "act_fn", nn.GELU()),
    "other activation": lambda subject, part: setattr(subject.parts["mlp"], "act_fn", nn.Softplus()),
    "evaluation": lambda subject, part: part.eval(),
    "hook": _hook,
}
parts = st.sampled_from(list(PATHS))
rewrites = st.tuples(parts, st.sampled_from(LINES))
edits = st.tuples(parts, st.sampled_from(list(EDITS))) | rewrites


def edit(subjects, name, how):
    for subject in subjects:
        if how in EDITS:
            EDITS[how](subject, subject.parts[name])
        else:
            subject.rewrite(name, how)


def check(before, after):
    """Returns the fused model."""
    stock, fused = subjects = Subject(), Subject()
    for name, how in before:
        edit(subjects, name, how)
    hp_modules.fuse(fused.model, quiet=True)
    assert_same_results(fused.step(), stock.step())
    for name, how in after:
        edit(subjects, name, how)
        assert_same_results(fused.step(), stock.step())
    return fused.model


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(rewrites, min_size=2, max_size=5), st.lists(edits, max_size=2), st.lists(edits, min_size=2, max_size=6))
def test_any_edits(rewritten, before, after):
    check(rewritten + before, after)


# A line that changes nothing at first, and an edit that wakes it.
WAKING = [
    ("self.gain", "attribute"),
    ("self.gain", "class attribute"),
    ("self.config.gain", "config"),
    ("GAIN", "global"),
    ("helper", "helper"),
    ("helper", "recording helper"),
    ("method", "method"),
    ("method", "instance's method"),
    ("mask", "buffer"),
    ("records", "flag"),
    ("1 + self.calls", "counter"),
]


@pytest.mark.parametrize(("words", "how"), WAKING)
def test_a_harmless_line_is_fused_until_an_edit_wakes_it(words, how):
    rewritten = [(name, next(line for line in LINES if words in line)) for name in ("norm", "mlp", "attention")]
    model = check(rewritten, [])
    assert all(kernel_calls(model.get_submodule(PATHS[name]), torch.ones(2, 32)) for name in ("norm", "mlp"))
    check(rewritten, [(name, how) for name, _ in rewritten])
