"""What a later release of an engine might do to the JSON that we read."""

RENAMED = "_v2"


def mutations(tree):
    """Yield each way to rename, drop or add a key of a kind of object, or to rename a word."""
    seen = set()
    for node in objects(tree):
        kind = kind_of(node)
        changes = [("add", "")]
        for key, value in node.items():
            changes += [("rename", key), ("drop", key)]
            if isinstance(value, str) and value[:1].isupper() and key not in ("value", "String"):
                changes.append(("reword", key))
        for action, key in changes:
            if (name := (kind, action, key, node[key] if action == "reword" else "")) not in seen:
                seen.add(name)
                yield name


def mutate(tree, mutation, only=None):
    """Apply a mutation to every object of its kind, or to the one at the position `only`."""
    kind, action, key, word = mutation
    found = [node for node in objects(tree) if kind_of(node) == kind]
    for node in found if only is None else found[only:][:1]:
        if action == "add":
            node["inverted"] = True
        elif action == "rename":
            node[key + RENAMED] = node.pop(key)
        elif action == "drop":
            del node[key]
        elif node[key] == word:
            node[key] += RENAMED
    return tree


def kind_of(node):
    words = (node.get(key) for key in ("expression_class", "class", "type"))
    return next((word for word in words if isinstance(word, str)), ""), tuple(node)


def objects(tree):
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for inner in tree if isinstance(tree, list) else ():
        yield from objects(inner)
