//! Compiles a list of allowed system calls to a seccomp program, in classic BPF. `seccomp` has the
//! lists.
//!
//! The program looks a call up in a few bit masks. The kernel compiles each one that is installed,
//! which for the usual chain of comparisons takes longer than creating the VM. The tests check its verdicts
//! against the rules, and against the program that seccompiler makes of them.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::sock_filter as Instruction;

/// A rule that allows one system call. Only the lower 32 bits of an argument are looked at, as the
/// kernel does with an `int`.
#[derive(Clone, Copy, Debug)]
pub enum Allow<'a> {
    /// Allows the call with any arguments.
    Any(c_long),
    /// Allows the call only if the argument at this index has one of these values.
    With(c_long, u8, &'a [u64]),
    /// Allows the call only if the argument at this index has none of these bits.
    Without(c_long, u8, c_int),
}

/// The kernel's `AUDIT_ARCH_X86_64`.
const X86_64: u32 = 0xc000_003e;

// These are offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// How many call numbers share a mask.
const GROUP: u32 = u32::BITS;

// These are the two operations of the class `BPF_MISC`, which the libc crate lacks.
const BPF_TAX: u32 = 0x00;
const BPF_TXA: u32 = 0x80;

/// Compiles a filter that allows a call if any of `rules` allows it. Other calls raise SIGSYS, and
/// a call of another architecture kills the process.
pub fn compile<'a>(rules: impl IntoIterator<Item = Allow<'a>>) -> Vec<Instruction> {
    let mut program = ReverseAssembler::default();
    let kill = program.prepend(BPF_RET, SECCOMP_RET_KILL_PROCESS, 0, 0);
    let allow = program.prepend(BPF_RET, SECCOMP_RET_ALLOW, 0, 0);
    // This is the first of the three verdicts, since a call falls through to it if no rule tests an
    // argument.
    let trap = program.prepend(BPF_RET, SECCOMP_RET_TRAP, 0, 0);

    // A call that is allowed with any arguments is one bit in the mask of its group of 32 numbers.
    let mut masks = BTreeMap::<u32, u32>::new();
    // Every other call has a test of its arguments, for which this has the first instruction.
    let mut argument_tests = BTreeMap::new();
    for rule in rules {
        let (Allow::Any(call) | Allow::With(call, ..) | Allow::Without(call, ..)) = rule;
        let call = u32::try_from(call).expect("a call's number");
        let mut next_test = argument_tests.get(&call).copied().unwrap_or(trap);
        let index = match rule {
            Allow::Any(_) => {
                *masks.entry(call / GROUP).or_default() |= 1 << (call % GROUP);
                continue;
            }
            Allow::With(_, index, values) => {
                for &value in values {
                    let value = value.try_into().expect("32 bits");
                    next_test = program.branch(BPF_JEQ, value, allow, next_test);
                }
                index
            }
            Allow::Without(_, index, bits) => {
                program.branch(BPF_JSET, bits.cast_unsigned(), next_test, allow);
                index
            }
        };
        argument_tests.insert(call, program.load(ARGUMENTS + 8 * u32::from(index)));
    }
    let mut next_test = trap;
    for (call, test) in argument_tests {
        next_test = program.branch(BPF_JEQ, call, test, next_test);
    }
    let by_arguments = program.load(NUMBER);

    // The instructions after this loop, which run before it, leave the call's group in the accumulator
    // and its bit in X.
    let mut next_group = by_arguments;
    for (group, mask) in masks.into_iter().rev() {
        program.branch(BPF_JSET, mask, allow, by_arguments);
        let look_up = program.prepend(BPF_MISC | BPF_TXA, 0, 0, 0);
        next_group = program.branch(BPF_JEQ, group, look_up, next_group);
    }
    program.prepend(BPF_ALU | BPF_RSH, GROUP.ilog2(), 0, 0);
    program.load(NUMBER);
    program.prepend(BPF_MISC | BPF_TAX, 0, 0, 0);
    program.prepend(BPF_ALU | BPF_LSH | BPF_X, 0, 0, 0);
    program.prepend(BPF_LD | BPF_IMM, 1, 0, 0);
    program.prepend(BPF_MISC | BPF_TAX, 0, 0, 0);
    program.prepend(BPF_ALU | BPF_AND, GROUP - 1, 0, 0);
    let number = program.load(NUMBER);
    program.branch(BPF_JEQ, X86_64, number, kill);
    program.load(ARCHITECTURE);
    // This load is the program's first instruction, and its value is never used. It turns off the
    // kernel's allow cache on purpose.
    //
    // When a filter is installed, the kernel emulates it once for every call number, to cache the
    // calls that are allowed whatever their arguments. That slows the start of each thread. The
    // emulator gives up at a load of an argument, so with this one first it does almost no work and
    // caches nothing. Every call then runs the filter, which is short anyway.
    program.load(ARGUMENTS);
    program.0.into_iter().rev().collect()
}

/// A program that is assembled from its last instruction to its first. Jumps only go forwards, so
/// their targets are always known.
#[derive(Default)]
struct ReverseAssembler(Vec<Instruction>);

/// The position of an instruction, counted from the program's end.
type Label = usize;

impl ReverseAssembler {
    fn prepend(&mut self, code: u32, k: u32, jt: u8, jf: u8) -> Label {
        self.0.push(Instruction { code: code.try_into().expect("an opcode"), jt, jf, k });
        self.0.len() - 1
    }

    fn load(&mut self, offset: u32) -> Label {
        self.prepend(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
    }

    fn branch(&mut self, test: u32, operand: u32, yes: Label, no: Label) -> Label {
        let skip = |label| u8::try_from(self.0.len() - 1 - label).expect("the lists are short");
        self.prepend(BPF_JMP | test, operand, skip(yes), skip(no))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use seccompiler::{
        SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };

    use super::*;
    use crate::testing::seeded;

    /// The kernel's `AUDIT_ARCH_I386`.
    const I386: u32 = 0x4000_0003;

    /// Interprets `program` for one system call, and returns its verdict.
    fn run(program: &[Instruction], architecture: u32, call: u32, arguments: [u32; 3]) -> u32 {
        let data = [call, architecture, 0, 0, arguments[0], !0, arguments[1], !0, arguments[2], !0];
        let mut next = 0;
        let mut value = 0;
        let mut x = 0;
        loop {
            let Instruction { code, jt, jf, k } = program[next];
            let holds = match u32::from(code) {
                BPF_RET => return k,
                BPF_ABS => {
                    value = data[k as usize / 4];
                    true
                }
                code if code == BPF_ALU | BPF_AND => {
                    value &= k;
                    true
                }
                code if code == BPF_LD | BPF_IMM => {
                    value = k;
                    true
                }
                code if code == BPF_ALU | BPF_RSH => {
                    value >>= k;
                    true
                }
                code if code == BPF_ALU | BPF_LSH | BPF_X => {
                    value <<= x;
                    true
                }
                code if code == BPF_MISC | BPF_TAX => {
                    x = value;
                    true
                }
                code if code == BPF_MISC | BPF_TXA => {
                    value = x;
                    true
                }
                code if code == BPF_JMP | BPF_JA => {
                    next += k as usize;
                    true
                }
                code if code == BPF_JMP | BPF_JEQ => value == k,
                code if code == BPF_JMP | BPF_JGE => value >= k,
                code if code == BPF_JMP | BPF_JSET => value & k != 0,
                code => panic!("opcode {code:#x}"),
            };
            next += 1 + usize::from(if holds { jt } else { jf });
        }
    }

    fn allows(rule: &Allow, call: c_long, arguments: [u32; 3]) -> bool {
        let argument = |index: u8| arguments[usize::from(index)];
        match *rule {
            Allow::Any(number) => number == call,
            Allow::With(number, index, values) => {
                number == call && values.contains(&argument(index).into())
            }
            Allow::Without(number, index, bits) => {
                number == call && argument(index) & bits.cast_unsigned() == 0
            }
        }
    }

    /// Compiles `rules` with seccompiler.
    fn compile_with_seccompiler(rules: &[Allow]) -> Vec<Instruction> {
        let mut calls = BTreeMap::<c_long, Vec<SeccompRule>>::new();
        let mut allow_if = |call, index, test, value| {
            let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value);
            let rule = SeccompRule::new(vec![condition.unwrap()]).unwrap();
            calls.entry(call).or_default().push(rule);
        };
        for rule in rules {
            match *rule {
                Allow::Any(_) => {}
                Allow::With(call, index, values) => {
                    for &value in values {
                        allow_if(call, index, SeccompCmpOp::Eq, value);
                    }
                }
                Allow::Without(call, index, bits) => {
                    allow_if(call, index, SeccompCmpOp::MaskedEq(bits.cast_unsigned().into()), 0);
                }
            }
        }
        // To seccompiler, a call with no rules is allowed with any arguments.
        for rule in rules {
            if let Allow::Any(call) = *rule {
                calls.insert(call, Vec::new());
            }
        }
        let filter = SeccompFilter::new(
            calls,
            SeccompAction::Trap,
            SeccompAction::Allow,
            TargetArch::x86_64,
        );
        filter.unwrap().try_into().unwrap()
    }

    fn any_rules() -> impl Strategy<Value = Vec<Allow<'static>>> {
        let rule = (0u8..3, prop_oneof![0i64..8, 28i64..36, 92i64..100], 0u8..3, 0usize..4)
            .prop_map(|(kind, call, index, n)| match kind {
                0 => Allow::Any(call),
                1 => Allow::With(call, index, &[3, 1, 4, 0][n..]),
                _ => Allow::Without(call, index, 1 << n),
            });
        prop::collection::vec(rule, 1..30)
    }

    /// Returns the call numbers to try. The x32 interface numbers its calls from 0x40000000.
    fn calls() -> impl Iterator<Item = u32> {
        (0..132).chain(0x4000_0000..0x4000_0024).chain([u32::MAX])
    }

    #[test]
    fn a_call_is_refused_also_when_no_rule_tests_an_argument() {
        for rules in [vec![], vec![Allow::Any(0)]] {
            assert_eq!(run(&compile(rules), X86_64, 1, [0; 3]), SECCOMP_RET_TRAP);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_program_allows_exactly_what_its_rules_do(
            rules in any_rules(),
            arguments in [0u32..5, 0u32..5, 0u32..5],
        ) {
            let program = compile(rules.iter().copied());
            for call in calls() {
                let allowed = rules.iter().any(|rule| allows(rule, call.into(), arguments));
                let expected = if allowed { SECCOMP_RET_ALLOW } else { SECCOMP_RET_TRAP };
                prop_assert_eq!(run(&program, X86_64, call, arguments), expected);
                prop_assert_eq!(run(&program, I386, call, arguments), SECCOMP_RET_KILL_PROCESS);
            }
        }

        #[test]
        fn a_program_gives_the_same_verdicts_as_seccompilers(
            rules in any_rules(),
            arguments in [0u32..5, 0u32..5, 0u32..5],
        ) {
            let ours = compile(rules.iter().copied());
            let theirs = compile_with_seccompiler(&rules);
            for architecture in [X86_64, I386] {
                for call in calls() {
                    prop_assert_eq!(
                        run(&ours, architecture, call, arguments),
                        run(&theirs, architecture, call, arguments)
                    );
                }
            }
        }
    }
}
