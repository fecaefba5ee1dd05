use proptest::prelude::*;

use super::*;

fn plan(steps: &[(&str, &[&str])]) -> Result<(ProcessDefaults, Vec<Step>), String> {
    let steps = steps.iter().map(|(keyword, args)| json!({ "type": keyword, "args": args }));
    let recipe: SdkRecipe =
        serde_json::from_value(json!({ "steps": Vec::from_iter(steps) })).unwrap();
    let plan = recipe.check(&Origin::Scratch, |_| None).map_err(|it| it.to_string())?;
    let mut settings = Settings::default();
    let steps =
        plan.apply(&mut settings, &mut Mask::default()).map_err(|error| format!("{error:#}"))?;
    Ok((settings.process, steps))
}

fn variables_of(step: &Step) -> Vec<&str> {
    let Action::Run { exec, .. } = &step.action else { panic!("it is no command") };
    Vec::from_iter(exec.env.iter().map(|(_, value)| str::from_utf8(value).unwrap()))
}

#[test]
fn variables_reach_only_the_steps_and_the_commands_of_their_own_build() {
    let build = |settings: &mut Settings, value: &str, mut recipe: serde_json::Value| {
        recipe["steps"] =
            json!([{ "type": "ENV", "args": ["A", value] }, { "type": "RUN", "args": [":"] }]);
        let recipe: SdkRecipe = serde_json::from_value(recipe).unwrap();
        let plan = recipe.check(&Origin::Scratch, |_| None).unwrap();
        let steps = plan.apply(settings, &mut Mask::default()).unwrap();
        assert_eq!(variables_of(&steps[0]), ["kept", value]);
    };
    let variable = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    let mut settings = Settings::default();
    settings.process.env = vec![variable("A", "image's"), variable("B", "kept")];
    let before = settings.process.clone();
    build(&mut settings, "first", json!({ "startCmd": "serve" }));
    build(&mut settings, "second", json!({ "readyCmd": "check" }));

    assert_eq!(settings.process, before);
    let (start, ready) = (vec![variable("A", "first")], vec![variable("A", "second")]);
    assert_eq!(settings.service.unwrap().variables, ServiceVariables { start, ready });
}

#[test]
fn settings_build_on_each_other_and_a_user_is_provided_once() {
    let (process, steps) = plan(&[
        ("ENV", &["A", "/a b", "B", r#"$A:${C:-c} \$A \n "'"#]),
        ("USER", &["user"]),
        ("WORKDIR", &["$A/c"]),
        ("WORKDIR", &["../d"]),
        ("USER", &["user"]),
        ("RUN", &[":"]),
    ])
    .unwrap();
    assert_eq!(variables_of(&steps[3])[1], r#"/a b:c $A \n "'"#);
    assert_eq!(process.workdir.as_deref(), Some("/a b/d"));
    let places = steps.iter().map(|step| Place::parse(&step.place).unwrap().0);
    assert_eq!(Vec::from_iter(places), [2, 3, 4, 6]);
}

#[test]
fn variables_that_double_are_stopped() {
    let doubling = [[("ENV", &["A", "x$A$A"][..])]; 40].concat();
    assert!(plan(&doubling).err().unwrap().starts_with("instruction 16: a template's variables"));
}

proptest! {
    #![proptest_config(bellglass_core::testing::seeded())]
    #[test]
    fn a_value_that_names_no_variable_is_kept_as_it_is(value in r#"[a\\"' {}\n]{0,10}"#) {
        let (_, steps) = plan(&[("ENV", &["A", &value]), ("RUN", &[":"])]).unwrap();
        prop_assert_eq!(variables_of(&steps[0]), [&value]);
    }

    #[test]
    fn any_step_is_planned_or_refused_with_its_place(
        keyword in "RUN|COPY|ENV|WORKDIR|USER",
        args in prop::collection::vec(r#"[a7=$\\"{}:/.*-]{0,6}"#, 0..6),
    ) {
        if let Err(why) = plan(&[(&keyword, &Vec::from_iter(args.iter().map(String::as_str)))]) {
            prop_assert!(why.contains("instruction 1: "), "{}", why);
        }
    }
}
