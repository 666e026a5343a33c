"""Prints the lowest version that pyproject.toml allows of each dependency, as a requirements file."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["cluster"], *extras["remote"]):
    print(requirement.replace(">=", "==", 1))
