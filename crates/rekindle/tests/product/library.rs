//! The public API, as a program uses it.

use rekindle::{Device, ErrorKind, FinishReason, Generation, Message, Model};

use crate::support::{document, fixture};

fn model() -> Model {
    Model::loader(&fixture("qwen3")).device(Device::Cpu).threads(1).cache_disk(0).load().unwrap()
}

fn short() -> Generation {
    Generation::default().max_tokens(40).logprobs(2)
}

#[test]
fn further_questions_reuse_the_whole_document() {
    let document = model().document(&document(10)).unwrap();
    assert_eq!(document.read_ahead().unwrap().unwrap().wait().unwrap().cached_tokens, 0);
    for question in ["Why?", "When does it open?"] {
        assert!(document.ask(question, &short()).unwrap().wait().unwrap().cached_tokens >= document.tokens());
    }
}

#[test]
fn streamed_pieces_add_up_to_the_answer_and_a_stop_string_cuts_it() {
    let (model, messages) = (model(), [Message::system("Be brief."), Message::user("Hello")]);
    let generation = short().temperature(1.0).seed(5);
    let mut reply = model.chat(&messages, &generation).unwrap();
    let pieces: Vec<String> = reply.by_ref().map(Result::unwrap).collect();
    let answer = reply.wait().unwrap();
    assert_eq!(pieces.concat(), answer.text);
    assert!(answer.tokens.iter().all(|token| token.logprob <= Some(token.top[0].1) && token.top.len() == 2));

    let stop: String = answer.text.chars().skip(6).take(5).collect();
    let cut = model.chat(&messages, &generation.stop(&stop)).unwrap().wait().unwrap();
    assert_eq!((cut.text.as_str(), cut.finish_reason), (answer.text.split(&stop).next().unwrap(), FinishReason::Stop));
}

#[test]
fn seeds_biases_and_penalties_steer_the_reply() {
    let model = model();
    let ids = |generation: Generation| -> Vec<u32> {
        let answer = model.chat(&[Message::user("Hello")], &generation).unwrap().wait().unwrap();
        answer.tokens.iter().map(|token| token.id).collect()
    };
    let random = || short().temperature(1.5);
    assert_eq!(ids(random().seed(1)), ids(random().seed(1)));
    assert_ne!(ids(random().seed(1)), ids(random().seed(2)));
    for only_the_best in [random().top_k(1), random().top_p(0.0), random().min_p(1.0)] {
        assert_eq!(ids(only_the_best), ids(short()));
    }
    let biased = || short().logit_bias(77, 60.0);
    assert_eq!(ids(biased()), [77; 40]);
    assert_ne!(ids(biased().frequency_penalty(2.0)), [77; 40]);
}

#[test]
fn a_dropped_reply_is_cancelled_and_the_model_goes_on() {
    let document = model().document(&document(100)).unwrap();
    let alone = document.ask("Why?", &short()).unwrap().wait().unwrap();
    for pieces_taken in [0, 1, 5] {
        let endless = document.ask("How?", &Generation::default().logit_bias(77, 100.0)).unwrap();
        assert_eq!(endless.take(pieces_taken).count(), pieces_taken);
    }
    assert_eq!(document.ask("Why?", &short()).unwrap().wait().unwrap().tokens, alone.tokens);
}

#[test]
fn errors_have_kinds() {
    let model = model();
    let kinds = [
        Model::load("./no/such/folder").err(),
        model.document(" \r\n").err(),
        model.document(&document(1000)).err(),
        model.chat(&[], &short()).err(),
        model.chat(&[Message::user("Hello")], &short().temperature(f32::NAN)).err(),
        Model::loader("any").cache_remote("ftp://host").err(),
    ];
    use ErrorKind::{InvalidInput, Load, TooLong};
    assert_eq!(
        kinds.map(|error| error.unwrap().kind()),
        [Load, InvalidInput, TooLong, InvalidInput, InvalidInput, InvalidInput]
    );
}
