"""Legal names of files that some library reads as a pattern, a URL, an option or another path."""

PIECES = [
    *("[lr=0.1]", "[", "]", "*", "?", "{a,b}", "\\", "%20", "%", "#", "::", ":", "@", "|", "&", ";", "$HOME", "~"),
    *(
        " ",
        "'",
        '"',
        "\n",
        "\t",
        "é",
        "模型",
        "🙂",
        "\udce9",
        "-",
        "..",
        ".__lock",
        ".orbax-checkpoint-tmp",
        "gs:",
        "x",
    ),
]


def odd_name(rng, length=4):
    """It starts with no dot, since a folder of data leaves hidden files out."""
    return "".join(rng.choices(PIECES, k=length)).lstrip(".") + "z"


def odd_names(rng, count):
    """Names that have every piece between them."""
    shuffled = rng.sample(PIECES, len(PIECES))
    return ["".join(shuffled[start::count]).lstrip(".") + "z" for start in range(count)]
