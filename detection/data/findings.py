"""What reading a data set finds out: problems, which stop training, and notes, which don't."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detection.data.names import listed
from detection.errors import InputError

FILES_NAMED = 3  # on one line
CAUSES_NAMED = 5  # in one refusal
PARTICULARS = re.compile(r"(?<!\w)'[^']*'|-?\d[\d.,e+]*")  # quoted text and numbers


@dataclass
class Findings:
    problems: list[InputError] = field(default_factory=list)
    # For each reason, the file that it applies to, once for each time that it does.
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def note(self, reason: str, file: str | Path) -> None:
        """Counts one more of `reason`, which reads well after a number: "box(es) of no size dropped"."""
        self.notes[reason].append(str(file))

    def note_lines(self) -> list[str]:
        """Returns a line for each reason, with its count and its first few files."""
        return [f"{len(files)} {reason}: {first_few(files)}" for reason, files in self.notes.items()]

    def problem_lines(self) -> list[str]:
        """Returns a line for each cause: its first problem in full, and then where else it occurs."""
        by_cause = defaultdict(list)
        for problem in self.problems:
            by_cause[PARTICULARS.sub("", problem.message)].append(problem)
        lines = []
        for first, *others in by_cause.values():
            places = [f"{other.file}:{other.line}" if other.line else str(other.file) for other in others]
            lines.append(f"{first} (and {len(others)} more like it, in {first_few(places)})" if others else str(first))
        return lines

    def refusal(self, data: str | Path, advice: str) -> InputError:
        """Returns one error that stands for all the problems of `data`. `advice` ends it."""
        if len(self.problems) == 1:
            (problem,) = self.problems
            return InputError(f"{problem.message}. {advice}" if advice else problem.message, problem.file, problem.line)
        lines = [f"{len(self.problems)} problems, which `minidl check` lists:", *self.problem_lines()[:CAUSES_NAMED]]
        return InputError("\n  ".join(lines) + (f"\n{advice}" if advice else ""), data)


def first_few(files: Sequence[str]) -> str:
    """Returns the first few different files. Those in the first one's folder are given without it."""
    first, *others = dict.fromkeys(files)
    folder = os.path.join(os.path.dirname(first), "")
    return listed([first, *(file.removeprefix(folder) for file in others[:FILES_NAMED])], FILES_NAMED)
