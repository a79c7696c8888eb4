"""Tool definitions, as an agent sends them with every turn. They are the same for everyone, so carry no marks."""


def _tool(name: str, description: str, **parameters: str) -> dict[str, object]:
    properties = {key: {"type": "string", "description": words} for key, words in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


# None is of use for what a prompt asks, so a model has no cause to call one instead of answering.
TOOLS = [
    _tool("get_tides", "Give the times of high and low water.", harbour="The harbour's name", date="As YYYY-MM-DD"),
    _tool("convert_currency", "Convert a sum at today's rate.", amount="The sum and its currency", to="A currency"),
    _tool("book_room", "Reserve a meeting room.", room="The room's name", hour="When the meeting starts"),
]
