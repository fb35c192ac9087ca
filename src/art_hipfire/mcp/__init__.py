"""Training tasks for an MCP server's tools, written by a model."""

from art_hipfire.mcp.generate_scenarios import (
    GeneratedScenario,
    GeneratedScenarioCollection,
    generate_scenarios,
    preview_scenarios,
)

__all__ = ["GeneratedScenario", "GeneratedScenarioCollection", "generate_scenarios", "preview_scenarios"]
