import re
import subprocess
import sys

import char_model
import common
import forecast
import music
import numpy as np
import pytest
import speaker
import speech
import text_generation
import translation
from matplotlib.image import imread
from safetensors.numpy import load_file

import tinygrad_seq as ts
from tests.examples import samples

SAMPLES = {
    text_generation: samples.text,
    music: samples.scales,
    speaker: samples.slopes,
    speech: samples.songs,
    translation: samples.parallel,
    forecast: samples.wave,
}
every_script = pytest.mark.parametrize("script", SAMPLES, ids=lambda script: script.__name__)


@pytest.fixture
def run(tmp_path, capsys):
    """Run a script on its sample, and return what it printed."""

    def run(script, *options, out="out", seed=0):
        sample = SAMPLES[script](tmp_path, seed)
        usual = ["--hidden=24", "--lr=0.02", "--epochs=2", "--out", tmp_path / out]
        capsys.readouterr()
        script.main([str(each) for each in (*sample, *usual, *options)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(common, "save_figure", lambda figure, path: None)


def figures(printed, start):
    """The numbers with decimals on the line that has `start`."""
    return [float(each) for each in re.findall(r"\d+\.\d+", re.search(f"{start}.*", printed)[0])]


def is_drawn(path):
    return imread(path)[..., :3].std() > 0.05


@pytest.mark.filterwarnings("error")  # a missing glyph warns
def test_labels_find_a_font_that_has_their_characters(tmp_path):
    # DejaVu Sans has no script g, and the STIX fonts that also come with matplotlib do.
    speaker.plot(np.arange(2), np.arange(2), ["ℊ", "$x^$"], tmp_path / "classes.png")
    assert is_drawn(tmp_path / "classes.png")


def test_the_demo_checks_learns_samples_and_draws(tmp_path, capsys):
    path = samples.text(tmp_path)[0]
    char_model.main(["--text", str(path), "--out", str(tmp_path / "new")])
    printed = capsys.readouterr().out
    assert "gradcheck passed" in printed
    assert figures(printed, "Held-out")[0] < 0.7 * figures(printed, "Bigram")[0]
    assert "吾輩は猫である。" in printed
    assert "<svg" in (tmp_path / "new/char_model.html").read_text("utf-8")


@pytest.mark.slow
def test_the_demo_runs_as_a_script_on_its_own_text(tmp_path):
    command = [sys.executable, char_model.__file__, "--steps=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Warning" not in done.stderr
    assert (tmp_path / "out/char_model.html").exists()


@pytest.mark.parametrize("script", [char_model, text_generation])
@pytest.mark.parametrize(
    ("contents", "cause"), [(None, "No such file"), ("", "is empty"), ("abc", "too short")]
)
def test_a_text_that_cannot_train_gets_one_line(tmp_path, script, contents, cause):
    path = tmp_path / "text.txt"
    if contents is not None:
        path.write_text(contents)
    with pytest.raises(SystemExit, match=cause) as stop:
        script.main([f"--text={path}" if script is char_model else str(path)])
    assert "\n" not in stop.value.code


def test_the_bigram_baseline_is_the_smoothed_count():
    expected = -np.log([2.1 / 2.2, 0.1 / 1.2]).mean()
    assert char_model.bigram_loss([0, 1, 0, 1], [0, 1, 1], 2) == pytest.approx(expected)


def test_text_generation_learns(run, tmp_path):
    printed = run(text_generation, "--epochs=4", "--prompt=名前", "--temperature=0")
    loss, bigram = figures(printed, "Test loss")
    assert loss < 0.7 * bigram
    assert (tmp_path / "out/sample.txt").read_text("utf-8").startswith("名前はまだ無い。")
    assert is_drawn(tmp_path / "out/losses.png")


def test_music_learns(run, tmp_path):
    loss, frequencies = figures(run(music, "--epochs=8"), "Test loss")
    # One of eight keys sounds, each as often as any other.
    assert frequencies == pytest.approx(np.log(8) + 7 * np.log(8 / 7), abs=0.05)
    assert loss < frequencies / 3
    assert is_drawn(tmp_path / "out/sample.png")


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_speaker_learns_what_only_order_shows(run, tmp_path, held_out):
    printed = run(speaker, "--epochs=5", f"--validation={held_out}")
    accuracy, baseline = figures(printed, "Test accuracy")
    assert accuracy > 95
    assert baseline < 70
    assert is_drawn(tmp_path / "out/confusion.png")


@pytest.mark.slow
def test_speech_learns_to_spell(run, tmp_path):
    assert figures(run(speech, "--epochs=20"), "Test words")[0] == 100
    lines = (tmp_path / "out/transcripts.txt").read_text().splitlines()
    assert lines[::3] == ["1_me_0.wav\tone", "No_me_0.wav\tno", "anna_me_0.wav\tanna"]
    assert is_drawn(tmp_path / "out/letters.png")


@pytest.mark.parametrize(
    ("name", "cause"), [("a" * 9 + "_me_9.wav", "too short to say"), ("é_me_3.wav", "letter 'é'")]
)
def test_a_recording_that_cannot_be_spelt_is_named(run, tmp_path, name, cause):
    samples.wavfile.write(tmp_path / name, 8000, samples.sung("no", 8000))
    with pytest.raises(SystemExit, match=f"{name} .*{cause}"):
        run(speech)


@pytest.mark.slow
def test_translation_learns(run, tmp_path):
    printed = run(translation, "--epochs=10", "--hidden=32", "--dropout=0", "--plot=c a f e")
    score, baseline = figures(printed, "Test BLEU")
    assert score > 90
    assert baseline < 50
    assert "c a f e -> C A F E </s>" in printed
    assert len((tmp_path / "out/translations.txt").read_text().splitlines()) == 20
    assert is_drawn(tmp_path / "out/attention.png")


def test_forecast_learns(run, tmp_path):
    printed = run(forecast, "--epochs=10")
    series = np.loadtxt(tmp_path / "wave.csv", delimiter=",", skiprows=1, usecols=1)
    for step in (1, 2, 3):
        ours, last, linear = figures(printed, f"\n +{step} ")
        expected = np.sqrt(np.mean((series[319 + step :] - series[319:-step]) ** 2))
        assert last == pytest.approx(expected, rel=1e-3)
        # Nothing that sees only the past can beat the noise of 0.3 by much.
        assert 0.2 < ours < last / 3
        assert 0.2 < linear < 0.5
    future = 50 + 10 * np.sin(np.arange(400, 403) / 2)
    np.testing.assert_allclose(figures(printed, "After"), future, atol=2)
    assert is_drawn(tmp_path / "out/forecast.png")


def test_forecast_takes_the_order_that_it_is_given(run, no_plots):
    assert "from 2000-01-01 to 2033-04-01" in run(forecast, "--epochs=1", "--date-column=month")
    assert "from 1 to 400" in run(forecast, "--epochs=1", "--file-order")


@pytest.mark.slow
@every_script
def test_a_stopped_run_resumes_to_the_same_bits(run, script, tmp_path, monkeypatch, no_plots):
    whole = run(script, "--dropout=0.1", out="whole")
    train_epoch = common.train_epoch

    def interrupted(*arguments):
        loss = train_epoch(*arguments)
        if arguments[-1] == 1:
            raise KeyboardInterrupt
        return loss

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped"):
        patch.setattr(common, "train_epoch", interrupted)
        run(script, "--dropout=0.1", out="parts")
    resumed = run(script, "--dropout=0.1", out="parts")

    assert "after epoch 1" in resumed
    assert "Epoch 1" not in resumed
    assert resumed.replace("parts", "whole").split("Epoch 2")[1] == whole.split("Epoch 2")[1]
    saved = (load_file(tmp_path / out / "checkpoint.safetensors") for out in ("whole", "parts"))
    np.testing.assert_equal(*saved)


def test_a_checkpoint_of_another_run_is_kept_until_restart(run, tmp_path, no_plots):
    path = tmp_path / "out/checkpoint.safetensors"
    run(forecast)
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=r"--cell lstm.*--restart"):
        run(forecast, "--cell=GRU")
    with pytest.raises(SystemExit, match="other data"):
        run(forecast, seed=1)
    assert "Epoch" not in run(forecast)
    assert path.read_bytes() == before
    assert re.findall(r"Epoch (\d)", run(forecast, "--epochs=3")) == ["3"]

    path.write_bytes(before[:100])
    with pytest.raises(SystemExit, match=r"cut short.*--restart"):
        run(forecast)
    ts.save(path)
    with pytest.raises(SystemExit, match="not written by these examples"):
        run(forecast)
    assert "Epoch 1" in run(forecast, "--restart")


def test_the_best_epoch_is_used(run, monkeypatch, no_plots):
    def results(losses, *options):
        remaining = iter(losses)
        monkeypatch.setattr(common, "evaluate", lambda model, batches: next(remaining))
        return run(forecast, "--restart", *options).split("Using the weights of epoch")[1]

    first = results([1.0, 2.0])
    assert first.startswith(" 1.")
    assert results([2.0, 1.0]).split("RMSE")[1] != first.split("RMSE")[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_stops_the_run(run):
    with pytest.raises(SystemExit, match="diverged in epoch 1"):
        run(forecast, "--lr=1e30")


@pytest.mark.parametrize(
    ("script", "option", "cause"),
    [
        (text_generation, "--prompt=cats!", "lacks: '!'"),
        (speech, "--validation-takes=20", "0 training takes"),
        (translation, "--target=fr", "train.fr: No such file"),
        (forecast, "--window=300", "too short"),
    ],
)
def test_options_that_do_not_fit_the_data(run, script, option, cause):
    with pytest.raises(SystemExit, match=cause):
        run(script, option)


@pytest.mark.parametrize("option", ["--epochs=0", "--dropout=1", "--lr=nan", "--cell=x"])
def test_options_out_of_range(run, capsys, option):
    with pytest.raises(SystemExit):
        run(music, option)
    assert f"argument {option.split('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"), [("1,2:3,4:flat", "label 'flat'"), ("1,2:up", "has 1 features")]
)
def test_test_series_must_be_like_those_of_training(tmp_path, line, cause):
    train, test, _ = samples.slopes(tmp_path)
    test.write_text(f"@classLabel true up flat\n@data\n{line}")
    with pytest.raises(SystemExit, match=cause):
        speaker.main([str(train), str(test)])


def test_text_without_spaces_is_not_taken_for_words():
    with pytest.raises(SystemExit, match="Put spaces between words"):
        translation.Vocabulary([["猫が好き。"], ["犬が好き。"]], "train.ja")


@every_script
def test_help(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["--help"])
    assert "peephole" in capsys.readouterr().out


@pytest.mark.slow
@every_script
@pytest.mark.parametrize("cell", common.CELLS)
def test_every_cell_trains_in_every_example(run, script, cell, tmp_path, no_plots):
    run(script, f"--cell={cell}", "--epochs=3", "--lr=0.01")
    losses = ts.load(tmp_path / "out/checkpoint.safetensors")["training"]
    assert losses[-1] < losses[0]


class MaskedCell(ts.nn.GRUCell):
    def begin(self, batch_size):
        return {"mask": ts.random.bernoulli(0.9, (batch_size, self.hidden_size))}

    def forward(self, x, h, mask):
        return super().forward(x, mask * h)


@pytest.mark.slow
@every_script
def test_a_cell_of_ones_own_may_have_a_begin(run, no_plots, monkeypatch, script):
    monkeypatch.setitem(common.CELLS, "masked", MaskedCell)
    assert "Test" in run(script, "--cell=masked", "--epochs=1")


def test_a_prompt_may_spell_its_accents_apart(run, no_plots, tmp_path):
    run(text_generation, "--epochs=1", "--prompt=猫て\u3099")
    assert (tmp_path / "out/sample.txt").read_text("utf-8").startswith("猫\u3067")
