"""Which of a table's columns make a vector."""

import pytest

from mprewrite import Options, UsageError
from support.feeds import columns, written

TRIPLE = {"x": [None, 3]}


@pytest.fixture
def read(tmp_path):
    def values(*contents, inputs=TRIPLE, **options):
        return columns([written(tmp_path / f"{i}.csv", text) for i, text in enumerate(contents)], inputs, **options)

    return values


@pytest.mark.parametrize(
    "content",
    [
        "a,b,smoker,medv\n1,2,yes,9\n",
        "region,a,b,medv\nwest,1,2,9\n",
        "a,b,medv,region\n1,2,9,west\n",
        "a,b,price,category\n1,2,9,toys\n",
        "class,a,b,medv\nfirst,1,2,9\n",
        "a,b,c,medv\n1,2,,9\n",
        "a,b,,medv\n1,2,3,9\n",
        "a,b,\n1,2,3\n",
        "a,b,y\n1,2,9\n",
        "Class,a,b\n9,1,2\n",
        "a,b,SalePrice\n1,2,9\n",
        "a,PassengerId,b\n1,9,2\n",
        "date,a,b\n20240101,1,2\n",
        ",a,b\n0,1,2\n",
        "Unnamed: 0.1,a,b\n0,1,2\n",
        "no,a,b\n" + "".join(f"{i},1,2\n" for i in range(1, 7)),
        "a,b,y0,y1,y2\n1,2,0,0,1\n",
        "a,b,c,k0,k1,k2\n1,2,3,0,0,1\n",
        "a,b,label\nkg,cm,usd\n1,2,9\n",
        "a,b\n1,2\n",
        "a,b,c,d\n1,2,3,4\n",
    ],
)
def test_position_is_not_guessed(read, content):
    with pytest.raises(UsageError, match="--columns"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "price,body_mass_index,width\n1,2,3\n",
        "z,x,y\n1,2,3\n",
        "index,a,b,c,target\n7,1,2,3,9\n",
        "label,a,b,c,\ncat,1,2,3,\n",
        "a,b,c,class\n1,2,3,rose\n",
        "f0,f1,f2,y0,y1,y2\n1,2,3,0,0,1\n",
    ],
)
def test_position_is_used_where_it_is_clear(read, content):
    assert read(content) == {"x": [[1, 2, 3]]}


def test_feature_with_an_empty_first_cell_is_not_replaced(read):
    with pytest.raises(UsageError, match="--columns"):
        read("a,b,c,medv\n1,,3,9\n1,2,3,9\n")


def test_later_tables_follow_the_first(read, tmp_path):
    expected = {"x": [[1, 2, 3], [4, 5, 6], [7, 8, 9]]}
    assert read("a,b,c\n1,2,3\n", "C;note;A;B\n6;x;4;5\n", "x_0,x_1,x_2\n7,8,9\n") == expected
    assert columns(tmp_path, TRIPLE) == expected
    for first, later in (("a,b,c", "a,b,d"), ("x_0,x_1,x_2", "a,b,c"), ("0,1,2", "a,b,c")):
        with pytest.raises(UsageError, match=r"1\.csv .* an earlier table.*--columns"):
            read(f"{first}\n1,2,3\n", f"{later}\n2,0,1\n4,5,6\n")
    with pytest.raises(UsageError, match=r"x of shape \[3\]"):
        read("x_0,x_1\n1,2\n", "x_0,x_1,x_2\n1,2,3\n", inputs={"x": [None, 2]})


def test_columns_choose_and_order(read):
    table = 'Title\n\nid,"b, kg",price,A,word\n7,2,9,1,hi\n'
    assert read(table, columns='a, "b, kg",id') == {"x": [[1, 2, 7]]}
    inputs = {"x": [None, None], "word": ("string", [None])}
    assert read(table, inputs=inputs, columns=["price", "a"]) == {"x": [[9, 1]], "word": ["hi"]}
    assert read("x_0,x_1,x_2,x_3\n0,1,2,3\n", columns="x_3,x_0,x_1") == {"x": [[3, 0, 1]]}


@pytest.mark.parametrize(
    ("content", "inputs", "given", "saying"),
    [
        ("a,b,c\n1,2,3\n", TRIPLE, "a,b,d", "--columns names d, which it lacks"),
        ("x_0,x_1,x_2\n1,2,3\n", TRIPLE, "x_0,x_1,x_9", "--columns names x_9, which it lacks"),
        ("a,b,c\n1,2,3\n", TRIPLE, "a,b", "--columns one column for each value"),
        ("a,b,c\n1,2,3\n", {"x": [None, 3], "z": [None, 3]}, "a,b,c", "name the other inputs' columns"),
        ("x_0,x_1,x_2\n1,2,3\n", TRIPLE, "a,b,c", "--columns is not used"),
        ("a,b\n1,2\n", {"a": [None], "b": [None]}, "a,b", "--columns is not used"),
        ("a,b,c,a\n1,2,3,4\n", TRIPLE, "a,b,c", "a more than once"),
    ],
)
def test_columns_that_do_not_apply_are_refused(read, content, inputs, given, saying):
    with pytest.raises(UsageError, match=saying):
        read(content, inputs=inputs, columns=given)


def test_columns_need_a_table():
    for samples in (None, {"x": [[1, 2, 3]]}):
        with pytest.raises(UsageError, match="--columns is not used"):
            columns(samples, TRIPLE, columns="a,b,c")


@pytest.mark.parametrize("given", ["", "a,,b", ["a", "a"], '"a', [1, 2]])
def test_columns_are_distinct_names(given):
    with pytest.raises(UsageError, match="columns"):
        Options(columns=given)
