"""Finds the option that a model server's reply names. An unclear reply counts as naming no option."""

import math
import re
from string import ascii_uppercase as LETTERS

# What may come before the answer: the start of the reply, or words such as "the answer is".
LEAD = r"""(?ix: \A\W*(option\W+)?
    | [^.\n]* (answer | _box | boxed | (option|choice)\ is | "(option|choice|letter|class|label)")
      (\ is)? \W* (option\W*)? )"""
# Words which show that a mentioned option is not the answer, as in "the wrong answer is B".
DOUBT = r"(?i)\b(no|not|never|cannot|unlikely|least|wrong|incorrect|out|if|whether)\b|n't|\?"
# A negation and the rest of its sentence. "There is no violence" does not name the class Violence.
DENIAL = r"(?i)\b(no|not|without|nothing)\b[^.\n]*"


def named_option(reply: str, options: dict[str, str]) -> int | None:
    """The index of the option that the reply begins with, or states to be the answer.

    Return None if there is no such option, or if the reply doubts that option or goes on to name another.
    """
    # Drop the model's reasoning, even if its <think> block was never closed.
    reply = reply.rpartition("</think>")[2].partition("<think>")[0].strip()
    # Drop descriptions that were copied from the prompt. They may hold a "no", or another class's name.
    for name, description in options.items():
        reply = re.sub(re.escape(f"{name}: {description}"), name, reply, flags=re.IGNORECASE)
    # In "A man walks", the A is not an option.
    letters = [rf"\b(?![AI] [a-z]){letter}\b" for letter in LETTERS[: len(options)]]
    names = [rf"\b(?i:{re.escape(name)})\b" for name in options]
    for number, (letter, name) in enumerate(zip(letters, names, strict=True)):
        # An answer is the letter, the name or both, and no further word follows it directly.
        answer = rf"(?:{letter}\W*{name}|{letter}(?!\W*{name})|{name})(?! *\w)"
        for match in re.finditer(rf"(?P<lead>{LEAD}){answer}", reply):
            rest = reply[match.end() :]
            # Doubt counts only up to the end of the answer's clause. After that comes an explanation.
            clause = re.split(r"[.,:;(\n]| [-–—] ", rest)[0]
            has_doubt = re.search(DOUBT, f"{match['lead']} {clause}")
            has_other_letter = any(re.search(other, rest) for other in letters if other != letter)
            has_other_name = any(
                re.search(other, re.sub(DENIAL, "", rest)) for other in names if other != name
            )
            if not (has_doubt or has_other_letter or has_other_name):
                return number
    return None


def probabilities(choice: dict, options: dict[str, str]) -> list[float]:
    """Each option's probability, from the top log-probabilities at the position of the answer's letter.

    If the server sent no log-probabilities there, the option that the reply names gets 1. If the reply
    names no option, every option gets 0.
    """
    named = named_option(choice["message"]["content"] or "", options)
    if named is None:
        return [0.0] * len(options)
    tokens = (choice.get("logprobs") or {}).get("content") or []
    at_letter = [token for token in tokens if token["token"].strip() == LETTERS[named]]
    alternatives = at_letter[-1].get("top_logprobs") if at_letter else None
    mass = dict.fromkeys(LETTERS[: len(options)], 0.0)
    for other in alternatives or []:
        if other["token"].strip() in mass and other["logprob"] is not None:
            mass[other["token"].strip()] += math.exp(other["logprob"])
    total = sum(mass.values())
    if 0 < total < math.inf:
        return [p / total for p in mass.values()]
    return [float(number == named) for number in range(len(options))]
