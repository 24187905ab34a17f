import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from conftest import REPO, write_records
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import report
from qa_utils import UserError
from qa_utils.data.examples import Example
from qa_utils.files import write_json
from qa_utils.metrics import score_routes
from qa_utils.predict.answers import Answer
from qa_utils.predict.grading import grade, mistakes
from qa_utils.predict.outputs import write_outputs
from qa_utils.report import results

CONTEXT = "The old mill stood by the river Tay until 1905. A new bridge came later, and the mill was lost."
BENCHMARK = ("duorc", "race", "relation_extraction")
HOSTILE = '</td><script>alert(1)</script> | [a](http://b.c) ![d](e) *f* _g_ `h` &amp; {{ 7 * 7 }} "\\" www.i.j ~~k~~'


def pair(answer, gold, context=CONTEXT, id_="q", question="Where?", domain="race", expert="race", confidence=0.99):
    """A question and its answer. A gold answer of "" means unanswerable, and None unlabelled."""
    spans = ((context.index(gold), context.index(gold) + len(gold)),) if gold else ()
    golds = None if gold is None else (gold,) * bool(gold)
    example = Example(id=id_, question=question, context=context, answers=golds, spans=spans, domain=domain)
    start = context.rindex(answer) if answer else 0
    verdict = "duorc" if expert == "generalist" else expert
    return example, Answer(
        id_, answer, start, start + len(answer), 0.5, expert, verdict, verdict, confidence, 1.0, None, []
    )


def scores(f1=50.0, domains=BENCHMARK, gate=False):
    per_domain = {domain: {"exact_match": 10.0 + at, "f1": f1, "questions": 2} for at, domain in enumerate(domains)}
    routes = {"gate": score_routes([domains[0], *domains], [domains[1], *domains], domains)} if gate else {}
    return {"exact_match": 40.0, "f1": f1, "questions": 2 * len(domains), "per_domain": per_domain, **routes}


def write_result(folder, pairs=None, **kwargs):
    examples, answers = zip(*pairs or [pair("Tay", "Tay")], strict=True)
    write_outputs(folder, answers, grade(examples, answers), scores(**kwargs))
    return folder


def write_model(folder, losses=(3.0, 2.0), f1s=(10.0, 30.0, 20.0)):
    epochs = [{"epoch": number, "f1": f1} for number, f1 in enumerate(f1s, start=1)]
    write_json(folder / "history.json", {"epochs": epochs, "losses": losses})
    write_json(folder / "all_results.json", max(epochs, key=lambda epoch: epoch["f1"]))
    write_json(folder / "run.json", {"learning_rate": 3e-5, "batch": 16})


def make(*folders):
    output = folders[0].parent / "report"
    report.main(["--result_dirs", *map(str, folders), "--output_dir", str(output)])
    return [(output / f"report.{kind}").read_text(encoding="utf-8") for kind in ("md", "html")]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_routed_tables_set_the_reports_figures_beside_ours(tmp_path):
    dev = tmp_path / "chain/results/dev"
    for row, f1 in {"untuned": 51, "baseline": 52, "moe_rol": 53, "expert_race_rs": 54}.items():
        write_result(dev / row, f1=f1, gate="moe" in row)
    write_result(tmp_path / "chain/results/test/moe_rol", f1=55, gate=True)
    text, page = make(tmp_path / "chain")
    assert {
        "| Untuned model, our decoder | 40.00 / 51.00 | – | not run | – |",
        "| Baseline | 40.00 / 52.00 | 34.55 / 50.28 | not run | – |",
        "| Mixture of experts | not run | 37.17 / 52.44 | not run | 42.94 / 59.82 |",
        "| Mixture of experts (ROL) | 40.00 / 53.00 | 38.73 / 54.19 | 40.00 / 55.00 | 43.85 / 61.90 |",
        "| Generalist | 40.00 / 52.00 | 34.55 / 50.28 | 10.00 / 52.00 | 30.16 / 40.84 | 11.00 / 52.00 | 18.75 / 35.26 "
        "| 12.00 / 52.00 | 54.69 / 74.60 |",
        "| RACE expert (RS) |  |  |  |  | 11.00 / 54.00 | 22.66 / 37.82 |  |  |",
        "| RE expert (ROL) |  |  |  |  |  |  | not run | 60.94 / 78.64 |",
        "| Domain classifier | 75.00 | 98.43 | 75.00 | 99.45 |",
    } <= set(text.splitlines())
    for output in text, page:
        assert "one-token answer" in output and "best epoch on dev" in output and "38.73 / 54.19" in output
        assert "Second report" not in output and "Scores by domain" not in output


def test_blended_table_sums_the_times_of_each_rows_models(tmp_path):
    chain = tmp_path / "chain"
    times = {
        "default/generalist": 65,
        "default/experts/squad": 600,
        "default/gate": 7,
        "grid/a": 3600,
        "tuned/gate": 120,
    }
    for name, seconds in times.items():
        write_model(chain / "models" / name)
        (chain / "stamps/models" / name).parent.mkdir(parents=True, exist_ok=True)
        (chain / "stamps/models" / name).write_text(f"1 2 3 4\n{seconds} seconds\n")
    for row in ("single", "equal_weights", "mlp_tuned"):
        write_result(chain / "results/dev" / row)
    text, _ = make(chain)
    assert {
        "| Untuned model, our decoder | not run | – | not run | – | none | – |",
        "| Baseline | 40.00 / 50.00 | 31.85 / 46.94 | not run | – | 1m 05s | 2h 30m |",
        "| Mixture with equal weights | 40.00 / 50.00 | 33.25 / 49.60 | not run | 40.80 / 58.90 | 11m 05s | 10h 30m |",
        "| Mixture with a trained MLP | not run | 34.35 / 50.65 | not run | – | not run | 11h 45m |",
        "| MLP mixture with grid search | 40.00 / 50.00 | 34.55 / 50.95 | not run | 40.94 / 59.08 | 1h 02m | 12h 15m |",
    } <= set(text.splitlines())
    assert "First report" not in text
    (chain / "stamps/models/grid/a").unlink()
    assert "| not timed | 12h 15m |" in make(chain)[0]


def test_other_results_get_a_plain_table(tmp_path):
    write_result(tmp_path / "mine/results/dev/baseline", domains=("leases", "tickets"))  # not the benchmark's
    example, answer = pair("Tay", None)
    write_outputs(tmp_path / "unlabelled", [answer], grade([example], [answer]), None)
    text, page = make(tmp_path / "mine", tmp_path / "unlabelled")
    assert "| results/dev/baseline | tickets | 2 | 11.00 | 50.00 |\n| results/dev/baseline | all | 4 | 40.00 |" in text
    assert "| unlabelled | no gold answers | – | – | – |" in text
    assert "34.55" not in text + page and "Histogram" in page


def test_a_run_of_the_main_job(tiny_run, tmp_path):
    report.main(["--result_dirs", str(tiny_run), "--output_dir", str(tmp_path)])
    folder, page = results.read_folder(tiny_run), (tmp_path / "report.html").read_text(encoding="utf-8")
    result = folder.results["results"]
    assert result.confidences.total() == result.overall.questions == 24
    assert result.mistakes.total() == round(24 * (1 - result.overall.exact_match / 100))
    assert list(result.confusion) == list(result.per_domain) == ["fruit", "ships", "tools"]
    assert list(folder.trainings) == ["experts/fruit", "experts/ships", "experts/tools", "gate", "generalist"]
    assert page.count("<svg") == 3 + 2 * 5 and "dev accuracy" in page and "Confusion matrix" in page


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("too long", pair("the river Tay until 1905", "river Tay")),
        ("too long", pair("mill was lost", "mill")),  # around an occurrence that was not labelled
        ("too long", pair("Tay until 1905. A new", "river Tay")),
        ("too long", pair("在北京市", "北京", context="他住在北京市。")),
        ("too short", pair("Tay", "river Tay")),
        ("wrong place", pair("new bridge", "old mill")),
        ("wrong place", pair("A", "Tay")),  # no words are left of it, which is not a part of every answer
        ("wrong place", pair("ill", "old mill")),
        ("wrong expert", pair("Tay", "river Tay", expert="duorc")),
        ("too short", pair("Tay", "river Tay", expert="generalist")),  # the threshold caught the gate's error
        ("too short", pair("Tay", "river Tay", domain="unknown to the gate")),
        ("no answer given", pair("", "Tay")),
        ("no answer expected", pair("Tay", "")),
    ],
)
def test_kinds_of_error(tmp_path, kind, case):
    folder = write_result(tmp_path / "answers", [case, pair("Tay", "Tay", id_="right")], gate=True)
    assert results.read_result(folder).mistakes == {kind: 1}
    assert re.findall("<summary><b>([a-z ]+)</b> <span", make(folder)[1]) == [kind]


@given(st.lists(st.integers(0, 600), min_size=4, max_size=4))
def test_passages_mark_exactly_the_two_spans(ends):
    context = "".join(chr(0x4E00 + at) for at in range(601))
    answer, gold = (context[min(two) : min(max(two), min(two) + 200) + 1] for two in (ends[:2], ends[2:]))
    example, given_answer = pair(answer, gold, context)
    for mistake in mistakes(grade([example], [given_answer])):
        passages = results.passages(mistake)
        assert all("".join(text for _, text in passage) in context for passage in passages)
        for name, span in {"predicted": answer, "gold": gold}.items():
            assert "".join(text for passage in passages for marks, text in passage if name in marks) == span


def test_histogram_and_curves(tmp_path):
    confidences = [(0.0, "generalist"), (0.94, "generalist"), (0.95, "race"), (1.0, "race"), (None, "race")]
    pairs = [pair("Tay", "Tay", confidence=confidence, expert=expert) for confidence, expert in confidences]
    result = results.read_result(write_result(tmp_path / "answers", pairs))
    assert (result.confidences, +result.to_generalist) == ({0: 1, 18: 1, 19: 2}, {0: 1, 18: 1})
    write_model(tmp_path / "model", losses=list(range(1000)))
    training = results.read_training(tmp_path / "model")
    assert (len(training.losses), training.losses[0], training.losses[-1]) == (100, (10, 4.5), (1000, 994.5))
    assert (training.scores, training.kept_epoch) == ([(1, 10), (2, 30), (3, 20)], 2)


def test_users_text_stays_text(tmp_path):
    def render(name, words):
        context = f"{words} before {words} after {words}"
        case = pair(f"after {words}", f"{words} before", context, words, words, words, words)
        folder = tmp_path / re.sub(r'[/\\"]', "", name)
        write_result(folder / "results", [case], domains=(words, f"new\nline {words}"), gate=True)
        write_model(folder / folder.name)
        text, page = make(folder)
        return Page(MarkdownIt().enable(["table", "strikethrough"]).render(text)), Page(page)

    for harmless, hostile in zip(render("plain", "plain"), render(HOSTILE, HOSTILE), strict=True):
        assert (hostile.tags, hostile.attributes) == (harmless.tags, harmless.attributes)
        assert hostile.texts.count(HOSTILE) == harmless.texts.count("plain") - ("svg" in hostile.tags) > 0
        assert not hostile.tags & {"script", "a", "img", "link"} and not hostile.attributes & {"src", "href"}
    assert not re.search(r"http://|www\.", (tmp_path / "report/report.md").read_text(encoding="utf-8"))  # autolinks


def test_the_page_does_not_grow_with_the_input(tmp_path):
    long = "word " * 20_000
    huge = pair(long, "Tay", f"Tay {long}", id_=long, question=long)
    write_model(write_result(tmp_path / "huge", [huge]) / "model", losses=[1.5] * 100_000)
    folder = write_result(tmp_path / "many", [pair("Tay", "river Tay", id_=str(number)) for number in range(5000)])
    _, page = make(folder, tmp_path / "huge")
    assert len(page) < 20_000 and page.count("<article>") == results.SHOWN_MISTAKES + 1
    assert "5,000" in page and "A sample" in page


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("results/all_results.json", "{", "all_results.json is damaged"),
        ("results/all_results.json", json.dumps(scores() | {"f1": None}), "all_results.json is damaged"),
        ("results/answers.jsonl", '{"gate_confidence": null}\n{"gate', "answers.jsonl, line 2 is damaged"),
        ("results/mistakes.jsonl", "{}", "mistakes.jsonl, line 1 .* lacks 'true_domain'"),
        ("model/history.json", "[]", "history.json is damaged"),
    ],
)
def test_a_damaged_file_is_named_and_the_last_report_stays(tmp_path, name, content, message):
    write_result(tmp_path / "run/results")
    write_model(tmp_path / "run/model")
    text, _ = make(tmp_path / "run")
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(UserError, match=message):
        make(tmp_path / "run")
    assert (tmp_path / "report/report.md").read_text(encoding="utf-8") == text


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        make(tmp_path / "run")
    write_records(tmp_path / "run/train.jsonl", [])
    write_model(tmp_path / "run/generalist/in_progress/staging")
    with pytest.raises(UserError, match="holds neither"):
        make(tmp_path / "run")
    assert not (tmp_path / "report").exists()


def test_no_heavy_library_is_imported(tmp_path):
    code = "import report, sys; report.main(); print({'torch', 'transformers'} & set(sys.modules))"
    argv = ["--result_dirs", write_result(tmp_path), "--output_dir", tmp_path]
    assert subprocess.check_output([sys.executable, "-c", code, *argv], cwd=REPO, text=True) == "set()\n"
