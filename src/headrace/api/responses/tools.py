"""The tools of a Responses request."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from headrace.core.fields import FailFastList, Json, RequestModel
from headrace.text.conversation import MAX_TOOLS, Tool
from headrace.text.messages import CUSTOM_INPUT, ToolName, unsupported_tool
from headrace.text.other_types import UnknownItem, json_text, wrap_unknown_types

# The types of the tools that run on OpenAI's servers begin with these. The model is not told of them.
HOSTED_TOOL_PREFIXES = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
)
_STRING_ARRAY = {"type": "array", "items": {"type": "string"}}


class InputFormat(RequestModel):
    syntax: str = ""
    definition: str = ""


class CallableTool(RequestModel):
    type: Literal["function", "custom"] = "function"
    name: ToolName
    description: str = ""
    parameters: Json = {}
    output_schema: Json = {}
    format: InputFormat | None = None

    def read(self) -> Tool:
        if self.type == "function":
            result = f"\nIts result follows this schema: {json_text(self.output_schema)}" if self.output_schema else ""
            return Tool(self.name, self.description + result, self.parameters)
        text = {"type": "string"}
        if self.format and self.format.definition:
            text["description"] = f"Text that follows this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(self.name, self.description, _schema({CUSTOM_INPUT: text}, [CUSTOM_INPUT]))


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[FailFastList[CallableTool], Field(max_length=MAX_TOOLS)] = []


class Skill(RequestModel):
    name: str = ""
    description: str = ""
    path: str = ""


class Environment(RequestModel):
    type: str = "local"
    skills: FailFastList[Skill] = []


class ShellTool(RequestModel):
    type: Literal["shell"]
    environment: Environment = Environment()

    def read(self) -> Tool | None:
        if self.environment.type != "local":
            return None
        lines = ["Runs shell commands, one after another."]
        for skill in self.environment.skills:
            lines.append(f"The skill {skill.name} has its instructions in {skill.path}: {skill.description}")
        properties = {
            "commands": _STRING_ARRAY,
            "max_output_length": {"type": "integer", "description": "The most characters of output to return."},
            "timeout_ms": {"type": "integer"},
        }
        return Tool(self.type, "\n".join(lines), _schema(properties, ["commands"]))


class LocalShellTool(RequestModel):
    type: Literal["local_shell"]

    def read(self) -> Tool:
        properties = {
            "command": _STRING_ARRAY | {"description": 'The program and its arguments, such as ["bash", "-c", "ls"].'},
            "env": {"type": "object", "additionalProperties": {"type": "string"}},
            "timeout_ms": {"type": "integer"},
            "working_directory": {"type": "string"},
        }
        return Tool(self.type, "Runs a program.", _schema(properties, ["command"]))


class ApplyPatchTool(RequestModel):
    type: Literal["apply_patch"]

    def read(self) -> Tool:
        diff = (
            "For create_file: every line of the file, each after a +. For update_file: hunks that each begin with a "
            "line @@, without line numbers. In a hunk, a line begins with a space if it stays, - if it is removed "
            "and + if it is added. Give three unchanged lines around each change."
        )
        properties = {
            "diff": {"type": "string", "description": diff},
            "path": {"type": "string"},
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        }
        return Tool(self.type, "Creates, updates or deletes one file.", _schema(properties, ["path", "type"]))


class ToolSearchTool(RequestModel):
    type: Literal["tool_search"]
    execution: str = "server"
    description: str = "Searches for more tools."
    parameters: Json = {}

    def read(self) -> Tool | None:
        return Tool(self.type, self.description, self.parameters) if self.execution == "client" else None


_Tool = CallableTool | Namespace | ShellTool | LocalShellTool | ApplyPatchTool | ToolSearchTool | UnknownItem
AnyTool = Annotated[_Tool, Field(discriminator="type"), wrap_unknown_types(_Tool, default="function")]


@dataclass(frozen=True)
class OfferedFunction:
    """A tool that the model may call. `tool` is its form in the prompt, and the rest is its form in the request."""

    tool: Tool
    type: str
    name: str
    namespace: str | None = None


def offered_functions(tools: list[AnyTool]) -> Iterator[OfferedFunction]:
    """Yields the tools that the client runs, with namespaces flattened. Those outside a namespace come first."""
    for tool in tools:
        if isinstance(tool, Namespace | UnknownItem):
            continue
        function = tool.read()
        if function:
            yield OfferedFunction(function, tool.type, function.name)
    for namespace in tools:
        if isinstance(namespace, Namespace):
            for index, member in enumerate(namespace.tools):
                function = replace(member.read(), name=flat_name(namespace.name, member.name))
                if index == 0 and namespace.description:
                    about = f"About all {flat_name(namespace.name, '*')} tools: {namespace.description}"
                    function = replace(function, description=f"{function.description}\n{about}")
                yield OfferedFunction(function, member.type, member.name, namespace.name)


def reject_unsupported_tools(tools: list[AnyTool]) -> None:
    for tool in tools:
        if (
            isinstance(tool, UnknownItem)
            and not tool.kind.startswith(HOSTED_TOOL_PREFIXES)
            and tool.fields.get("execution") != "server"
        ):
            raise unsupported_tool(tool.kind)


def as_sent(tool: AnyTool) -> Json:
    """Returns a tool as the client sent it, for the response to echo."""
    return tool.fields if isinstance(tool, UnknownItem) else tool.model_dump(exclude_unset=True)


def flat_name(namespace: str | None, name: str) -> str:
    """Returns a tool's name in the prompt, which has no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ToolReference(RequestModel):
    """Refers to a tool by its name, to a built-in tool by its type, or to all the tools of a namespace."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def key(self) -> str:
        """The name of that tool or group in the Toolset."""
        if self.type == "namespace":
            return group_name(self.name)
        return flat_name(self.namespace, self.name) if self.type in ("function", "custom") else self.type


def group_name(namespace: str) -> str:
    """Returns the name of a namespace's group in the Toolset. The model reads it in notes, so it is in words."""
    return f"the {flat_name(namespace, '*')} tools"


# These models validate the arguments of the built-in tools, in the form that their call items have.


class _ShellAction(BaseModel):
    commands: list[str]
    max_output_length: int | None = None
    timeout_ms: int | None = None


class _LocalShellAction(BaseModel):
    command: list[str]
    env: dict[str, str] = {}
    timeout_ms: int | None = None
    type: Literal["exec"] = "exec"
    working_directory: str | None = None


class _FileChange(BaseModel):
    diff: str
    path: str
    type: Literal["create_file", "update_file"]


class _FileDeletion(BaseModel):
    path: str
    type: Literal["delete_file"]


def built_in_call(type: str, arguments: Json) -> Json | None:
    """Returns the fields of the output item for a built-in tool's call, or None if the arguments do not fit it."""
    try:
        if type == "shell":
            return {"action": _ShellAction.model_validate(arguments).model_dump(), "environment": {"type": "local"}}
        if type == "local_shell":
            return {"action": _LocalShellAction.model_validate(arguments).model_dump()}
        if type == "apply_patch":
            model = _FileDeletion if arguments.get("type") == "delete_file" else _FileChange
            return {"operation": model.model_validate(arguments).model_dump()}
    except ValidationError:
        return None
    return {"execution": "client", "arguments": arguments}


def _schema(properties: dict[str, Any], required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required}
