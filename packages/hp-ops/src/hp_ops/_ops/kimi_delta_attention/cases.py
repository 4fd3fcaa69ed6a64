import functools

from hp_ops._ops.gated_delta_rule import cases

rule_case = functools.partial(cases.rule_case, by_feature=True)
repeating_case = functools.partial(cases.repeating_case, by_feature=True)

SUITES = [cases.rule_suite("chunk_kimi_delta_attention", by_feature=True)]
