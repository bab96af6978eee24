// Tells Porcupine what an append-only log is, and asks it whether histories are linearizable.
//
// Each JSON value on stdin is the history of one log, and gets a verdict on stdout.
package main

import (
	"encoding/json"
	"flag"
	"io"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

type operation struct {
	Kind     string  `json:"kind"`
	CallNs   int64   `json:"call_ns"`
	ReturnNs int64   `json:"return_ns"`
	Expected *int    `json:"expected"` // the length that a conditional append asked for
	Length   int     `json:"length"`   // the length that an append or a conflict found
	Last     int     `json:"last"`     // how many records a read asked for
	Values   []int64 `json:"values"`
}

type verdict struct {
	Result  porcupine.CheckResult `json:"result"`
	Reached int                   `json:"reached"` // the longest log that any order came to, which locates a fault
}

// A state is a log's newest record. States share the records before it, so a step copies nothing.
type state struct {
	length int
	value  int64
	before *state
}

func step(s *state, op *operation) (bool, *state) {
	switch op.Kind {
	case "append":
		if op.Length != s.length || (op.Expected != nil && *op.Expected != s.length) {
			return false, s
		}
		for _, value := range op.Values {
			s = &state{s.length + 1, value, s}
		}
		return true, s
	case "conflict":
		return op.Length == s.length && *op.Expected != s.length, s
	case "read":
		return endsWith(s, op.Values) && (len(op.Values) == op.Last || len(op.Values) == s.length), s
	}
	panic("unknown kind of operation: " + op.Kind)
}

func endsWith(s *state, values []int64) bool {
	for i := len(values) - 1; i >= 0; i, s = i-1, s.before {
		if s.length == 0 || s.value != values[i] {
			return false
		}
	}
	return true
}

func equal(a, b *state) bool {
	for a != b && a.length == b.length && a.value == b.value {
		a, b = a.before, b.before
	}
	return a == b
}

func check(operations []*operation, timeout time.Duration) verdict {
	history := make([]porcupine.Operation, len(operations))
	for i, op := range operations {
		history[i] = porcupine.Operation{Input: op, Call: op.CallNs, Return: op.ReturnNs}
	}
	empty, reached := &state{}, 0
	model := porcupine.Model{
		Init:  func() any { return empty },
		Equal: func(a, b any) bool { return equal(a.(*state), b.(*state)) },
		Step: func(s, op, _ any) (bool, any) {
			possible, next := step(s.(*state), op.(*operation))
			if next.length > reached {
				reached = next.length
			}
			return possible, next
		},
	}
	result := porcupine.CheckOperationsTimeout(model, history, timeout)
	return verdict{result, reached}
}

func main() {
	timeout := flag.Duration("timeout", time.Minute, "how long the search may take for each log")
	flag.Parse()
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	input.DisallowUnknownFields()
	// One log at a time, since Porcupine's memory grows with the square of a history's length.
	for {
		var operations []*operation
		if err := input.Decode(&operations); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if err := output.Encode(check(operations, *timeout)); err != nil {
			log.Fatal(err)
		}
	}
}
