"""MkDocs hooks that add the generated references and the repository's other files to the manual."""

import html
import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

import shardstream
from shardstream.cli.app import app

ROOT = Path(__file__).parent.parent
# The documented members of each class. Other members without an underscore are internal.
PUBLIC_MEMBERS = {
    "Batch": "indices sources num_tokens loss_weight is_filler state to",
    "Corpus": "parallel records",
    "Layout": "templates collate count_tokens recount_tokens estimate_work",
    "Loader": "epoch set_epoch steps_left updates state_dict load_state_dict",
    "RandomAccessDataset": "collate lengths",
    "Rows": "padded mask lengths positions values",
    "Sample": "index source is_filler",
    "ShardDataset": "num_samples num_truncated num_truncated_tokens batch_at set_epoch "
    "load_state_dict",
    "Source": "split",
    "Stream": "from_corpus from_webdataset map filter flat_map apply shuffle sort batch bucket "
    "endless",
    "Template": "of",
    "Update": "num_tokens state no_sync",
    "Vocabulary": "extend save load",
    "Writer": "write write_table write_all close abort",
}


def on_files(files, config):
    """Add the files outside docs/ that pages link to."""
    pages = {
        "index.md": (ROOT / "README.md").read_text().replace("](docs/", "]("),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "]("),
        "LICENSE.md": f"# License\n\n```text\n{(ROOT / 'LICENSE').read_text()}```\n",
    }
    for path in sorted((ROOT / "examples").glob("*.py")):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for uri, markdown in pages.items():
        files.append(File.generated(config, uri, content=markdown))
    return files


def on_page_markdown(markdown, page, config, files):
    """Point repository links at the pages from `on_files`, and append the two references."""
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = re.sub(r"\]\((?:\.\./)?CHANGELOG\.md", "](changelog.md", markdown)
    markdown = markdown.replace("](LICENSE)", "](LICENSE.md)")
    if page.file.src_uri == "api.md":
        return markdown + render_api_reference(markdown)
    if page.file.src_uri == "cli.md":
        return markdown + render_command_reference()
    return markdown


def render_api_reference(api_page):
    """Return mkdocstrings directives for the public names, and the integrations in `api_page`."""
    names = [f"shardstream.{name}" for name in shardstream.__all__]
    integrations = api_page.partition("## Trainers")[2].partition("\n## ")[0]
    for module, cell in re.findall(r"^\| `(\w+)` \|[^|]*\|(.*)", integrations, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", cell):
            names.append(f"shardstream.integrations.{module}.{name}")
    lines = ["", "## Reference"]
    for name in names:
        members = PUBLIC_MEMBERS.get(name.rpartition(".")[2], "").split()
        lines += ["", f"::: {name}", "    options:"]
        lines += [f"      members: {members}", f"      inherited_members: {members}"]
    return "\n".join(lines)


def render_command_reference():
    """Return each command's help text, with a table of its arguments and options."""
    lines = ["", "## Reference"]
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=name)
        usage = " ".join(["shardstream", name, *command.collect_usage_pieces(context)])
        lines += ["", f"### shardstream {name}", "", f"`{usage}`", "", escape_text(command.help)]
        lines += ["", "| Argument or option | Description |", "|---|---|"]
        for parameter in command.get_params(context):
            if record := parameter.get_help_record(context):
                lines.append(f"| `{record[0]}` | {escape_text(record[1])} |")
    return "\n".join(lines)


def escape_text(text):
    """Escape the characters of a help text that Markdown would interpret, except in code spans."""
    parts = text.split("`")
    for index in range(0, len(parts), 2):
        parts[index] = re.sub(r"([\\|*\[\]])", r"\\\1", html.escape(parts[index], quote=False))
    return "`".join(parts)
