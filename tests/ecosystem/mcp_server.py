"""An MCP server on stdio."""

from mcp.server.fastmcp import FastMCP

server = FastMCP("geometry", log_level="CRITICAL")


@server.tool()
def area(size: tuple[int, int], scale: dict[str, int]) -> int:
    """The scaled area of a rectangle."""
    if min(size) < 0:
        raise ValueError("a side is negative")
    return size[0] * size[1] * scale["by"]


if __name__ == "__main__":
    server.run()
