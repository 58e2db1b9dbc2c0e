"""What the name of a host range says about the kind of its time."""

import re

AUTOGRAD = "autograd"

_AUTOGRAD = re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$")
_LAUNCH = re.compile(r"(?:cuda|cu|hip)\w*Launch(?!HostFunc)")
_WAITS = re.compile(r"(?:cuda|cu|hip)(?:(?:Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy(?!.*Async))")
_ALLOCATES = re.compile(
    r"(?:cuda|hip)(?:Malloc|Free|Host(?:Alloc|Malloc|Free|Register))|cuMem(?:Alloc|Free|Create|Map)"
)
# Names that PyTorch and Lightning give, which mean the same as an operator and as an annotation.
_KNOWN = {
    "gc": re.compile(r"Python GC$"),
    "compile": re.compile(r".*\(dynamo_timed\)$|(?:entire_frame|backend)_compile$"),
    "collective": re.compile(r"(?:nccl|gloo|c10d|_c10d_functional):|nccl[A-Z]|record_param_comms$"),
    "data": re.compile(r"enumerate\(Data(?:Loader|Pipe)\)|.*\.\w+_dataloader_next$"),
    "optimizer": re.compile(r"Optimizer\.(?:step|zero_grad)#"),
    "forward": re.compile(r"nn\.Module: "),
}
# Words in the program's own annotations. `checkpoint` alone may mean activation checkpointing, so it is not one.
_WORDS = {
    "checkpoint": r"(?:save|write) (?:checkpoint|ckpt)|(?:checkpoint|ckpt) (?:save|write)",
    "evaluation": r"eval|evaluate|evaluation|validation|validate",
    "data": r"data ?load(?:er|ing)?|(?:load|get|next|fetch|wait for) (?:data|batch)|batch generator|^data$",
    "forward": r"forward|fwd",
    "backward": r"backward|bwd",
    "optimizer": r"optimi[sz]er|optim|zero grad",
}
_WORD_PATTERNS = {kind: re.compile(rf"\b(?:{words})\b") for kind, words in _WORDS.items()}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def call_kind(name: str) -> str | None:
    """The kind of a call to CUDA or HIP that can hold the host up, or None for any other."""
    return "device" if _WAITS.match(name) else "work" if _ALLOCATES.match(name) else None


def is_launch(name: str) -> bool:
    return bool(_LAUNCH.match(name))


def known_kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KNOWN.items() if pattern.match(name)), None)


def is_autograd(name: str) -> bool:
    return bool(_AUTOGRAD.match(name))


def annotation_kind(name: str) -> str | None:
    """The kind that an annotation's words give. One that names two, such as `forward_backward`, gives none."""
    words = " ".join(_WORD.findall(name)).lower()
    kinds = [kind for kind, pattern in _WORD_PATTERNS.items() if pattern.search(words)]
    return kinds[0] if len(kinds) == 1 else None
