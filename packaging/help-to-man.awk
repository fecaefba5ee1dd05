# Turns a program's --help into a manual page, so that the two cannot disagree.

function escaped(text) {
  gsub(/\\/, "\\e", text)
  gsub(/-/, "\\-", text)
  return "\\&" text
}

BEGIN { printf ".TH %s 1 \"\" \"bellglass %s\"\n.nh\n.ad l\n.SH NAME\n", toupper(page), version }

NR == 1 { print escaped(page " - " $0); next }

/^ *$/ { gap = 1; next }

/^Usage:/ { in_usage = has_section = 1; print ".SH SYNOPSIS"; sub(/^Usage: */, ""); gap = 0 }
in_usage && !gap { sub(/^ +/, ""); print escaped($0) "\n.br"; next }
{ in_usage = 0 }

/^[A-Z][A-Za-z ]*:$/ { has_section = 1; print ".SH " toupper(substr($0, 1, length($0) - 1)); gap = 0; next }

# An option or a command, with its description beside it or below it.
/^  [^ ]/ || /^      --/ {
  sub(/^ +/, "")
  width = match($0, /  +/) ? RSTART - 1 : length($0)
  print ".TP\n.B \"" escaped(substr($0, 1, width)) "\""
  $0 = substr($0, width + 1)
  gap = 0
  if ($0 == "") next
}

!has_section { has_section = 1; print ".SH DESCRIPTION"; gap = 0 }

{
  if (gap) print (/^ / ? ".IP" : ".PP")
  else if (/^ +- /) print ".br"
  gap = 0
  sub(/^ +/, "")
  print escaped($0)
}

END { print ".SH SEE ALSO\nThe manual, in share/doc/bellglass beside the folder of these pages." }
