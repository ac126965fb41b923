//! A server whose engine has stopped must end, so that a supervisor starts a new one.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use rekindle_engine::{Device, Engine};
use rekindle_executor::{Block, Drafted, Executor, MultiStepDecode, PageOp, Placement, PreparedPrefix, Step};
use rekindle_kernels::multi_step::AcceptedToken;
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::{Ceilings, Error, Result};
use rekindle_models::Checkpoint;
use rekindle_server::{Config, Server};

use crate::support::{fixture, on};

/// An executor that fails, or panics, as soon as it has work.
struct Broken {
    placement: Placement,
    panics: bool,
}

impl Broken {
    fn fail<T>(&self) -> Result<T> {
        assert!(!self.panics, "the executor panics");
        Err(Error::Device("it fell off the bus".into()))
    }
}

impl Executor for Broken {
    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn prepare_pages(&mut self, _: &[PageOp]) -> Result<()> {
        self.fail()
    }

    fn draft(&mut self, _: &[Block]) -> Result<Vec<Vec<Drafted>>> {
        self.fail()
    }

    fn forward(&mut self, _: &Step) -> Result<()> {
        self.fail()
    }

    fn wait(&mut self) -> Result<()> {
        self.fail()
    }

    fn sample(&mut self, _: &Step, _: &mut Vec<SampleResult>) -> Result<()> {
        self.fail()
    }

    fn multi_step_decode(&mut self, _: &MultiStepDecode) -> Result<Vec<Vec<AcceptedToken>>> {
        self.fail()
    }

    fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        Vec::new()
    }

    fn add_packed(&mut self, _: PreparedPrefix) -> Result<u32> {
        self.fail()
    }

    fn remove_packed(&mut self, _: u32) -> Result<()> {
        self.fail()
    }

    fn experts_read(&mut self) -> Result<u64> {
        self.fail()
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        self.fail()
    }
}

#[test]
fn a_server_answers_with_the_failure_of_its_engine_and_then_ends_with_an_error() {
    let completion = ("/v1/completions", r#"{"prompt": "Hi"}"#);
    let message_stream = ("/v1/messages", r#"{"messages": [{"role": "user", "content": "Hi"}], "stream": true}"#);
    let error_event = concat!("event: error\n", r#"data: {"type":"error","error":{"type":"api_error""#);
    for (panics, (route, body), status, expected) in [
        (false, completion, "5", "it fell off the bus"),
        (true, completion, "5", "engine_stopped"),
        (false, message_stream, "200", error_event),
    ] {
        let (checkpoint, options) = (Checkpoint::open(&fixture("llama"), None).unwrap(), on(Device::Cpu));
        let mut loaded = rekindle_executor::load(&checkpoint, &options).unwrap();
        loaded.executor = Box::new(Broken { placement: loaded.executor.placement().clone(), panics });
        let engine = Engine::with_executor(&checkpoint, loaded, &options).unwrap();

        let runtime = tokio::runtime::Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let head = format!("POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close");
        write!(client, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();

        // This shutdown only keeps a server that stays up from hanging the test.
        let shutdown = async { tokio::time::sleep(Duration::from_secs(60)).await };
        let ended = runtime.block_on(Server::new(engine, Config::default()).unwrap().run(listener, shutdown));
        assert!(ended.unwrap_err().to_string().contains("the engine has failed"));
        let mut answer = String::new();
        client.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(expected), "{answer}");
    }
}
