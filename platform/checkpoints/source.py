"""`ModelSource`: the name and revision of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSource:
    """All that is needed to open the same model in any process."""

    name: str  # a hub id, a folder or a file
    revision: str | None = None  # a commit, branch or tag on the hub
    max_model_len: int | None = None  # replaces the limit that the checkpoint states

    @classmethod
    def of(cls, given: "ModelSource | str") -> "ModelSource":
        return given if isinstance(given, ModelSource) else cls(str(given))

    def __str__(self) -> str:
        return self.name
