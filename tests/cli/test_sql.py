"""The `sql` command."""

import pytest
from click.testing import CliRunner

from lakehouse_offload.cli.main import cli
from tests.lakes import DeltaLake, IcebergLake, numbered

QUERY = (
    "select part, sum(id) as total\r\nfrom db.t\r\n"
    "where id < 4 and text <> 'é' group by 1 order by 1;"
)
ANSWER = "part,total\np0,3\np1,1\np2,2\n"


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    lakes = IcebergLake(tmp_path_factory.mktemp("ice")), DeltaLake(tmp_path_factory.mktemp("delta"))
    for lake in lakes:
        lake.create(numbered(0, 30))
    return lakes


@pytest.fixture
def run(lakes):
    properties = [f"-P{key}={value}" for key, value in lakes[0].properties.items()]
    return lambda *arguments, **options: CliRunner().invoke(
        cli, ["--catalog", "test", "sql", *properties, *map(str, arguments)], **options
    )


def test_a_catalog_table_joins_a_path_and_a_named_table(run, lakes):
    path = lakes[1].location
    query = (
        f"with c as (from d where id < 3) select count(*) as n from db.t join '{path}' p "
        "using (id) join c using (id)"
    )
    assert run(query, "-t", f"d={path}").output == "n\n3\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_query_from_a_file_or_a_pipe(encoding, run, tmp_path):
    (tmp_path / "q.sql").write_bytes(QUERY.encode(encoding))
    assert run("--file", tmp_path / "q.sql").output == ANSWER
    assert run("-", input=QUERY.encode(encoding)).output == ANSWER


@pytest.mark.parametrize(
    "query",
    [
        "select column_name from (describe db.t) limit 1",
        "describe db.t",
        "pivot db.t on part using sum(id) group by id order by id limit 1",
        "create table u as from db.t; from u limit 1",
    ],
)
def test_other_statements_find_their_tables(query, run):
    result = run(query)
    assert result.exit_code == 0, result.output
    assert "id" in result.output


def test_nested_dates_beyond_pythons(run):
    shown = run("select [date '9999-12-31' + 5] as days", "--format", "json").output
    assert shown == '{"days": ["10000-01-05"]}\n'


def test_a_result_is_copied_to_a_file(run, lakes, tmp_path):
    rows = f"select t.id, d.part from '{lakes[1].location}' d, db.t where t.id = d.id and t.id = 4"
    assert run(f"copy ({rows}) to '{tmp_path}/out.csv'").exit_code == 0
    assert (tmp_path / "out.csv").read_text() == "id,part\n4,p1\n"


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["--explain", QUERY], "  Aggregate:   sum by part"),
        ([f"explain {QUERY}"], "  Aggregate:   sum by part"),
        (["--analyze", QUERY], "  Rows:        3"),
        (["--explain", "from db.t where text = chr(27) || 'x'"], r"  Filter:      text = '\x1bx'"),
    ],
)
def test_explain(arguments, line, run):
    assert line in run(*arguments).output.splitlines()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a QUERY or --file"),
        (["selec"], "syntax error"),
        (["from db.missing"], "db.missing"),
        (["from t", "-t", "t"], "NAME=TABLE"),
        (["from '/no/such/table'"], "no table, file or folder"),
    ],
)
def test_errors(arguments, message, run):
    result = run(*arguments)
    assert result.exit_code != 0
    assert message in result.output
    assert "--debug" not in result.output


def test_intervals_and_repeated_names_are_printed(run):
    query = "select id, id + 1 id, 7 id_1, to_days(id::int) d, [d] l from db.t where id = 2"
    assert run(query).output == "id,id,id_1,d,l\n2,3,7,2 days,[2 days]\n"
    assert run(query, "-f", "json").output == (
        '{"id": 2, "id_2": 3, "id_1": 7, "d": "2 days", "l": "[2 days]"}\n'
    )
