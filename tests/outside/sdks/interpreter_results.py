"""Results: text, tables and charts."""

import base64
import textwrap

from notebook import Cells


class Results(Cells):
    def chart(self, code):
        prelude = "import datetime, matplotlib.pyplot as plt, pandas\n"
        [result] = self.cell(f"{prelude}{textwrap.dedent(code)}\nplt.show()").results
        self.assertTrue(base64.b64decode(result.png, validate=True).startswith(b"\x89PNG"))
        return result.chart

    def test_a_table_has_its_columns_in_order(self):
        code = """
            import pandas
            days = pandas.to_datetime(["2024-02-29", None])
            pandas.DataFrame({"z": [2**60, 2], "a": [0.1 + 0.2, None], 3: days})
        """
        [result] = self.cell(code).results
        columns = [
            ("z", [2**60, 2]),
            ("a", [0.1 + 0.2, None]),
            ("3", ["2024-02-29T00:00:00", None]),
        ]
        self.assertEqual(list(result.data.items()), columns)
        self.assertIn("<table", result.html)

    def test_displays_come_before_the_main_result(self):
        code = """
            from IPython.display import Markdown
            display(Markdown("# a"))
            display({"text/csv": "a,b"}, raw=True)
            {"a": [1, None]}
        """
        heading, table, main = self.cell(code).results
        self.assertEqual((heading.markdown, heading.is_main_result), ("# a", False))
        self.assertEqual(table.extra, {"text/csv": "a,b"})
        self.assertEqual((main.json, main.is_main_result), ({"a": [1, None]}, True))

    def test_a_result_that_is_too_large_says_what_it_lost(self):
        code = "display({'text/html': 'x' * (8 << 20), 'text/plain': 'y' * 400_000}, raw=True)"
        execution = self.cell(code)
        self.assertEqual(
            (execution.results[0].html, len(execution.results[0].text)), (None, 400_000)
        )
        self.assertIn("lost its html", execution.logs.stderr[0])

    def test_a_line_chart(self):
        chart = self.chart("""
            plt.plot([datetime.date(2024, 1, day) for day in (1, 2)], [1, 10], label="up")
            plt.axhline(5); plt.yscale("log"); plt.title("Growth"); plt.ylabel("Mass (kg)")
        """)
        self.assertEqual((chart.type, chart.title, chart.y_unit), ("line", "Growth", "kg"))
        self.assertEqual((chart.x_scale, chart.y_scale), ("datetime", "log"))
        self.assertEqual(len(chart.x_ticks), len(chart.x_tick_labels))
        points = [("2024-01-01T00:00:00", 1), ("2024-01-02T00:00:00", 10)]
        self.assertEqual([(line.label, line.points) for line in chart.elements], [("up", points)])

    def test_a_figure_of_several_charts(self):
        chart = self.chart("""
            figure, axes = plt.subplots(2, 3)
            figure.suptitle("All")
            dots, bars, pie, boxes, days, picture = axes.flat
            dots.scatter(["a", "b"], [3, 4])
            pandas.DataFrame({"p": [1, 2], "q": [3, -4]}, ["u", "v"]).plot.barh(ax=bars)
            pie.pie([1, 3], labels=["few", "many"])
            boxes.boxplot([[1, 2, 3, 4, 50], [5, 6, 7]])
            pandas.Series([7, 8, 9], pandas.date_range("2024-03-01", periods=3)).plot(ax=days)
            picture.imshow([[1]])
        """)
        self.assertEqual((chart.type, chart.title), ("superchart", "All"))
        kinds = ["scatter", "bar", "pie", "box_and_whisker", "line", "unknown"]
        self.assertEqual([part.type for part in chart.elements], kinds)
        dots, bars, pie, boxes, days, _ = (part.elements for part in chart.elements)
        self.assertEqual(dots[0].points, [("a", 3), ("b", 4)])
        self.assertEqual(
            [(bar.group, bar.label, bar.value) for bar in bars],
            [("p", "u", 1), ("p", "v", 2), ("q", "u", 3), ("q", "v", -4)],
        )
        self.assertEqual([(it.label, it.angle) for it in pie], [("few", 90), ("many", 270)])
        self.assertEqual(
            [list(vars(box).values()) for box in boxes],
            [["1", 1, 2, 3, 4, 4, [50]], ["2", 5, 5.5, 6, 6.5, 7, []]],
        )
        self.assertEqual(days[0].points[2], ("2024-03-03T00:00:00", 9))
