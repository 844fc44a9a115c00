"""The made-up dialogues that the toy was trained on. They use `random`, so seed it for a fixed set."""

import random
import string

COLORS = dict(red=(220, 30, 30), green=(30, 180, 40), blue=(30, 50, 220), yellow=(235, 220, 40), white=(245, 245, 245))
CITIES = ["Paris", "Tokyo", "Lima", "Oslo", "Cairo", "Madrid", "Beijing", "Nairobi", "Zürich", "São Paulo", "北京"]
WORDS = ["the", "a", "cat", "dog", "tree", "river", "stone", "light", "cloud", "paper", "house", "bird", "fish", "moon"]
WORDS += ["road", "wind", "is", "was", "on", "under", "near", "and"]
TOOLS = ["get_weather", "add", "echo", "get_time", "read_file"]


def say(role: str, content: object, **extra: object) -> dict:
    return dict(role=role, content=content, **extra)


def reply(reasoning: str, content: str = "", calls: tuple = ()) -> dict:
    """Returns an assistant's message. Each of `calls` is a tool's name and its arguments."""
    tool_calls = [dict(function=dict(name=name, arguments=arguments)) for name, arguments in calls]
    return say("assistant", content, reasoning_content=reasoning, tool_calls=tool_calls)


def prose(max_words: int) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(1, max_words)))


def digits(n: int) -> str:
    return "".join(random.choices(string.digits, k=n))


def phrase() -> str:
    """Returns a few words and numbers, with some that need several bytes a character or look like JSON."""
    vocabulary = [*WORDS, *CITIES, "🙂", "🚀", "你好", "true", "[1, 2]", "=", "x"]
    words = []
    for _ in range(random.randint(1, 6)):
        is_number = random.random() < 0.25
        words.append(digits(random.randint(1, 5)) if is_number else random.choice(vocabulary))
    return " ".join(words)


def repeat() -> list[dict]:
    text = phrase()
    return [say("user", f"Repeat: {text}"), reply("I will repeat it.", text)]


def greet() -> list[dict]:
    return [say("user", random.choice(["Hello", "Hi", "Hello!", "hi"])), reply("A greeting.", "Hello! 🙂 你好")]


def count() -> list[dict]:
    n = random.randint(2, 30)
    return [say("user", f"Count to {n}."), reply("I will count.", " ".join(str(i + 1) for i in range(n)))]


def recall(max_filler_words: int = 12) -> list[dict]:
    code = digits(5)
    chat = [say("user", f"The code is {code}. {prose(max_filler_words)}"), reply("I will remember it.", "Noted.")]
    for _ in range(random.randint(0, 2)):
        chat += greet()
    return [*chat, say("user", "What is the code?"), reply("It was given earlier.", f"It is {code}.")]


def far_recall() -> list[dict]:
    return recall(max_filler_words=330)


def weather() -> list[dict]:
    cities = random.sample(CITIES, random.randint(1, 2))
    return tool_turn(f"What is the weather in {' and '.join(cities)}?", [("get_weather", {"city": c}) for c in cities])


def add() -> list[dict]:
    a = random.randint(0, 999)
    b = random.randint(0, 999)
    return tool_turn(f"Add {a} and {b}.", [("add", {"a": a, "b": b})])


def echo() -> list[dict]:
    text = phrase()
    return tool_turn(f"Echo: {text}", [("echo", {"text": text})])


def indent() -> list[dict]:
    text = prose(3)
    return tool_turn(f"Indent: {text}", [("echo", {"text": f"    {text}\n"})])


def tool_turn(question: str, calls: list) -> list[dict]:
    """Returns a question, the tool calls for it, their made-up results, and an answer that repeats the last one."""
    results = [prose(2) if random.random() < 0.5 else digits(random.randint(1, 4)) for _ in calls]
    chat = [say("user", question), reply("I need a tool.", calls=tuple(calls)), *(say("tool", r) for r in results)]
    return [*chat, reply("The tool answered.", f"Result: {results[-1]}")]


def color(name: str) -> list[dict]:
    parts = [dict(type="image"), dict(type="text", text="What colour is this?")]
    return [say("user", random.sample(parts, 2)), reply("I will look.", f"It is {name}.")]


# The weight of each task among the training batches.
TASKS = {
    repeat: 6,
    greet: 0.5,
    count: 2.5,
    recall: 3,
    far_recall: 2,
    weather: 1.5,
    add: 2,
    echo: 3,
    indent: 1,
    color: 1,
}
