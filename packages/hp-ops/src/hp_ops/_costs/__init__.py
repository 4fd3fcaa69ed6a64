"""Works out a Triton launch's FLOPs and bytes from the kernel's own source, without Triton and without data.

`source` loads a kernel with `language` in place of `triton.language`. The kernel then runs once for the whole launch,
on the `tile`s that stand for its values, and `walk` counts how often each statement would have been executed.
`planned` scales the counts of Huawei's compiler to that launch.
"""
