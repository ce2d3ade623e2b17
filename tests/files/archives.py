"""Office files with markup that no library for writing them offers."""

import io
import zipfile

SCHEMAS = "http://schemas.openxmlformats.org"
NAMESPACES = (
    f'xmlns:w="{SCHEMAS}/wordprocessingml/2006/main" xmlns:m="{SCHEMAS}/officeDocument/2006/math" '
    f'xmlns:a="{SCHEMAS}/drawingml/2006/main" xmlns:p="{SCHEMAS}/presentationml/2006/main" '
    f'xmlns:r="{SCHEMAS}/officeDocument/2006/relationships" '
    f'xmlns:mc="{SCHEMAS}/markup-compatibility/2006" xmlns:v="urn:schemas-microsoft-com:vml" '
    'xmlns:a14="http://schemas.microsoft.com/office/drawing/2010/main"'
)
THREE_QUARTERS = (
    "<m:oMath><m:f><m:num><m:r><m:t>3</m:t></m:r></m:num>"
    "<m:den><m:r><m:t>4</m:t></m:r></m:den></m:f></m:oMath>"
)


def saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def changed(data, parts):
    """`parts` has a part's new text, or a pair of a text in it and what takes its place."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    for name, change in parts.items():
        if isinstance(change, tuple):
            text = contents[name].decode()
            assert change[0] in text
            change = text.replace(*change)
        contents[name] = change
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return file.getvalue()
