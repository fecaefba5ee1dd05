use proptest::prelude::*;

use super::*;

fn plan(steps: &[(&str, &[&str])]) -> Result<(Process, Vec<Step>), String> {
    let steps = steps.iter().map(|(keyword, args)| json!({ "type": keyword, "args": args }));
    let recipe: Recipe = serde_json::from_value(json!({ "steps": Vec::from_iter(steps) })).unwrap();
    let plan = recipe.check(&Origin::Scratch, |_| None).map_err(|it| it.to_json().to_string())?;
    let mut settings = Settings::default();
    let steps = plan.apply(&mut settings).map_err(|error| format!("{error:#}"))?;
    Ok((settings.process, steps))
}

#[test]
fn settings_build_on_each_other_and_a_user_is_provided_once() {
    let (process, steps) = plan(&[
        ("ENV", &["A", "/a b", "B", r#"$A:${C:-c} \$A \n "'"#]),
        ("USER", &["user"]),
        ("WORKDIR", &["$A/c"]),
        ("WORKDIR", &["../d"]),
        ("USER", &["user"]),
    ])
    .unwrap();
    assert_eq!(process.env[1].1, r#"/a b:c $A \n "'"#);
    assert_eq!(process.workdir.as_deref(), Some("/a b/d"));
    let places = steps.iter().map(|step| Place::parse(&step.place).unwrap().0);
    assert_eq!(Vec::from_iter(places), [2, 3, 4]);
}

#[test]
fn variables_that_double_are_stopped() {
    let doubling = [[("ENV", &["A", "x$A$A"][..])]; 40].concat();
    assert!(plan(&doubling).err().unwrap().starts_with("instruction 16: a template's variables"));
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn a_value_that_names_no_variable_is_kept_as_it_is(value in r#"[a\\"' {}\n]{0,10}"#) {
        prop_assert_eq!(&plan(&[("ENV", &["A", &value])]).unwrap().0.env[0].1, &value);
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
