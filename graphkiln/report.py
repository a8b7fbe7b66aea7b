"""What a compile did. `Summary` is stable; the other parts are diagnostics and may change."""

from pydantic import BaseModel, Field

REPORT_VERSION = 1

VERIFIED = "verified"
UNVERIFIED = "unverified"
DIFFERENT = "different"


class Summary(BaseModel):
    """The outcome of a compile in a few figures."""

    verdict: str = Field(description="`verified` if every result is, else `unverified`.")
    reason: str | None = Field(default=None, description="Why the verdict is not `verified`.")
    target: str | None = Field(description="The resolved target; null for a graph alone.")
    nodes_before: int = Field(description="Nodes of the original, with subgraphs, less Constant.")
    nodes_after: int = Field(description="Nodes of the portable graph, counted the same way.")
    bytes_before: int = Field(description="Size of the original with its external data.")
    bytes_after: int = Field(description="Size of the portable graph with its external data.")
    seconds: float = Field(description="How long the compile took.")


class Report(BaseModel):
    """The contents of `report.json`. Fields that this release does not know are ignored."""

    version: int = REPORT_VERSION
    summary: Summary
