"""The closed vocabulary from which the keys and strings of a checkpoint's retained entries are built.

A key such as `alice` cannot be told from a setting by its form, so only known terms are accepted.
"""

import re

_SETTING_WORDS = frozenset(
    """
    acc acc1 acc5 accum accumulate accumulation accuracy activation adam adamw alpha amp arch architecture
    args auc augment auroc average averaged avg backbone base batch batches best beta beta1 beta2 betas bias
    bicubic bilinear blocks bn bs categories cfg channel channels chans checkpoint class classes clip
    completed config conv correct cosine count cpu criterion crop cuda current decay depth depths device dim
    dims drop dropout ema embed embedding encoder epoch epochs eps epsilon error eval expansion f1 factor
    false feature features filters final fn fold format fp fp16 freeze frozen gamma gelu global grad
    gradient groups head heads height hidden hparams hyper hyperparameters image img in init initial input
    inputs interpolation is iter iteration iterations iters kernel kwargs label labels last layer layers
    learning lightning linear loss lr max mean meta metadata metric metrics milestones min mixup mlp mode
    model module momentum mult multiplier n name names nc nesterov net network norm normalise normalize
    normalizer num number of opt optim optimizer options out output outputs padding parameters params patch
    path patience pct pool pos precision pretrained pytorch rate ratio recall relu resize resolution rmsprop
    scale sched scheduler score seed settings sgd shape size sizes smoothing start std step steps stride
    temperature test threshold timm tn top1 top5 torch torchvision total tp train training transform true
    type units use val valid validation version warmup wd weight weights width workers
    """.split()  # noqa: SIM905
)
_CLASS_MAP_WORDS = frozenset("class2idx id id2label idx idx2class index label2id map mapping to".split())  # noqa: SIM905
_DESCRIPTIVE_WORDS = frozenset(
    """
    bank buffer by cache callbacks counts data dataset decoder dict dir example examples exemplars extra
    file files hardest history ids images indices list loops losses means memory paths per png prototypes
    queue rng rows sample samples scaler schedulers state states student teacher user users
    """.split()  # noqa: SIM905
)
"""Words that a receipt may print, but that do not make a key a setting."""
_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])|[^ ._/-]")


def split_words(key: object) -> list[str]:
    """Returns the lowercase words of a snake_case, camelCase or dotted `key`; none for a non-string."""
    return [word.lower() for word in _WORD.findall(key)] if isinstance(key, str) else []


def is_setting_name(key: object) -> bool:
    """Whether `key` consists of training terms only."""
    words = split_words(key)
    return 0 < len(words) <= 6 and _SETTING_WORDS.issuperset(words)


def is_class_map_name(key: object) -> bool:
    """Whether `key` could name a list or mapping of class names."""
    words = split_words(key)
    return 0 < len(words) <= 6 and (_SETTING_WORDS | _CLASS_MAP_WORDS).issuperset(words)


def mask_key(key: object) -> str:
    """Returns `key` with `*` for each unknown word, since the key itself may be a sample id."""
    if not isinstance(key, str):
        return "*"
    known_words = _SETTING_WORDS | _CLASS_MAP_WORDS | _DESCRIPTIVE_WORDS
    masked = _WORD.sub(lambda word: word[0] if word[0].lower() in known_words else "*", key[:100])
    return re.sub(r"\*([ ._/-]*\*)+", "*", masked)
